# Scales a Kubernetes Deployment called headrace-decode from zero, by the requests that wait for it or run on it.
# The gateway exports that number, so it must stay up. Probe it at /live: /health fails while decode is at zero.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: headrace-decode
spec:
  scaleTargetRef:
    name: headrace-decode
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 15
  cooldownPeriod: 600
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Each gateway that is scraped reports the whole total, so take the maximum and not the sum.
        query: max(headrace_stage_requests{stage="decode"})
        # Requests for each worker. Keep it at or a little below --max-num-seqs.
        threshold: "64"
        # The gauge is absent when the broker cannot be asked, and that must not read as an empty queue.
        ignoreNullValues: "false"
