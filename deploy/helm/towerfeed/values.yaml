image:
  # Built from deploy/Dockerfile, with whatever packages your functions import.
  repository: towerfeed
  tag: "" # the chart's appVersion by default
  pullPolicy: IfNotPresent
  pullSecrets: []
rayVersion: 2.61.0 # in the image

workers:
  # The service grows and shrinks between these, and Ray adds and removes pods to hold them.
  min: 1
  max: 32
  cpusPerWorker: 1
  perPod: 4
  # A worker takes about 800 MB with TensorFlow, and its queue besides.
  memoryPerWorkerMi: 2560
  queueMi: 1024
  firstPort: 7470 # a pod's workers take ports from here on
  serviceAccountName: "" # whose identity reaches the storage
  podAnnotations: {}
  podSecurityContext: {} # added to the chart's, such as {fsGroup: 2000, supplementalGroups: [100]}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  env: []

coordinator:
  port: 7460
  metricsPort: 7461
  logFormat: json
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 4Gi}
  env: [] # any option of `towerfeed serve`, such as {name: TOWERFEED_RECORD_TIMEOUT, value: "900"}

# The pod that has Ray's head and the coordinator.
head:
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

data:
  # Any volume's source, such as {persistentVolumeClaim: {claimName: imagenet}}. Only workers mount it, to read.
  volume: {}
  mountPath: /data

# Of each worker pod, for indexes and inflated shards.
cache:
  sizeGi: 20
  volume: {} # an emptyDir by default

# A Secret with the keys `token` (the trainers') and `auth_token` (Ray's). By default the chart makes one and keeps it.
existingSecret: ""

tls:
  secretName: "" # of type kubernetes.io/tls, for the name by which trainers reach the Service

networkPolicy:
  enabled: true
  trainers: # who may reach the coordinator and the workers' rows
    - podSelector:
        matchLabels: {towerfeed-trainer: "true"}
  monitoring: # who may reach the metrics, which need no token
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
