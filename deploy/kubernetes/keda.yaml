# Scales deployment.yaml. An empty queue does not mean idle, so running sequences count too.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: shardline
spec:
  scaleTargetRef: {name: shardline}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600} # a pod takes minutes to come back
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(tgi_queue_size{app="shardline"})
        threshold: "5" # for each pod
        ignoreNullValues: "false" # a missing series is a fault, not an empty queue
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(tgi_batch_current_size{app="shardline"})
        threshold: "48" # three quarters of --max-batch-size
        ignoreNullValues: "false"
