# One pod for each replica: 8 billion parameters on 2 GPUs. See docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline
spec:
  selector:
    matchLabels: {app: shardline}
  template:
    metadata:
      labels: {app: shardline}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "3000"}
    spec:
      # The pause of preStop, then --graceful-termination-timeout, then time to exit.
      terminationGracePeriodSeconds: 110
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: shardline
          image: shardline
          command: [shardline, serve]
          args:
            - --model-id=meta-llama/Meta-Llama-3-8B-Instruct
            - --num-shard=2
            - --max-batch-size=64
            - --hostname=0.0.0.0
            - --port=3000
            - --graceful-termination-timeout=90
            - --json-output
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: shardline, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 3000}
          # /live answers before the weights are downloaded, and while shards restart.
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
            preStop: # lets the Service stop sending requests before they would be refused
              exec:
                command: [sleep, "5"]
          resources:
            limits: {nvidia.com/gpu: "2"}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm} # NCCL needs more than a container's 64 MB
      volumes:
        - {name: data, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: shardline
spec:
  selector: {app: shardline}
  ports:
    - {name: http, port: 80, targetPort: http}
