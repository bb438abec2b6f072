# One replica of 4 ranks over 2 pods; the leader also runs the router. See docs/deployment.md.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: shardline-large
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: None # recreating the replica would lose the router, and its open requests
    leaderTemplate:
      metadata:
        labels: {app: shardline-large, role: leader}
        annotations: {prometheus.io/scrape: "true", prometheus.io/port: "3000"}
      spec:
        terminationGracePeriodSeconds: 110
        enableServiceLinks: false
        securityContext: &user {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
        containers:
          - name: router
            image: shardline
            command: [shardline, router]
            args:
              - --model-id=meta-llama/Meta-Llama-3-70B-Instruct
              - --shard-addresses=$(POD):3100,$(POD):3101,$(POD)-1.shardline-large:3100,$(POD)-1.shardline-large:3101
              - --hostname=0.0.0.0
              - --port=3000
              - --graceful-termination-timeout=90
              - --json-output
            env: &environment
              - name: POD
                valueFrom:
                  fieldRef: {fieldPath: metadata.name}
              - name: SHARD_SECRET
                valueFrom:
                  secretKeyRef: {name: shardline, key: shard-secret}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: shardline, key: hf-token, optional: true}
            ports:
              - {name: http, containerPort: 3000}
            startupProbe:
              httpGet: {path: /live, port: http}
              periodSeconds: 2
              failureThreshold: 150
            livenessProbe:
              httpGet: {path: /live, port: http}
              timeoutSeconds: 5
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 2
              timeoutSeconds: 2
            lifecycle:
              preStop:
                exec:
                  command: [sleep, "5"]
          - &shards
            name: shards
            image: shardline
            command: [torchrun]
            args:
              - --nnodes=2
              - --nproc-per-node=2
              - --rdzv-backend=c10d
              - --rdzv-endpoint=$(LWS_LEADER_ADDRESS):29400
              - --max-restarts=1000
              - --no-python
              - shardline
              - shard
              - --model-id=meta-llama/Meta-Llama-3-70B-Instruct
              - --shard-host=0.0.0.0
              - --json-output
            env: *environment
            lifecycle:
              preStop: # the shards must outlast the router's draining
                exec:
                  command: [sleep, "100"]
            resources:
              limits: {nvidia.com/gpu: "2"}
            volumeMounts:
              - {name: data, mountPath: /data}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - {name: data, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
    workerTemplate:
      metadata:
        labels: {app: shardline-large}
      spec:
        terminationGracePeriodSeconds: 110
        enableServiceLinks: false
        securityContext: *user
        containers: [*shards]
        volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: shardline-large-http
spec:
  selector: {app: shardline-large, role: leader}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# torchrun's rendezvous and the collectives have no authentication, so only the replica may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shardline-large
spec:
  podSelector:
    matchLabels: {app: shardline-large}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: shardline-large}
    - ports:
        - {port: 3000}
