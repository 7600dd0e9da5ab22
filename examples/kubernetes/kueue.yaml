# A patch for the pod template: queue each Job with Kueue, and state what it needs.
metadata:
  labels:
    kueue.x-k8s.io/queue-name: gpus
spec:
  containers:
    - name: smoke
      resources:
        requests: {cpu: "1", memory: 4Gi}
