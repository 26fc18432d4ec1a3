{{- $workers := .Values.workers }}
{{- if gt (int $workers.min) (int $workers.max) }}
{{- fail "workers.min is above workers.max" }}
{{- end }}
{{- if ge (int $workers.queueMi) (int $workers.memoryPerWorkerMi) }}
{{- fail "workers.queueMi leaves nothing of workers.memoryPerWorkerMi" }}
{{- end }}
{{- if ne 4 (list (int .Values.coordinator.port) (int .Values.coordinator.metricsPort) 6379 8080 | uniq | len) }}
{{- fail "coordinator.port and coordinator.metricsPort must differ from each other and from Ray's 6379 and 8080" }}
{{- end }}
{{- if not (regexMatch "^[a-z][-a-z0-9]*$" .Release.Name) }}
{{- fail "the release's name becomes a Service's, so it must start with a letter and have no dot" }}
{{- end }}
{{- $cpus := mul $workers.perPod $workers.cpusPerWorker }}
{{- $memory := printf "%dMi" (add 1024 (mul $workers.perPod $workers.memoryPerWorkerMi)) }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "towerfeed.name" . }}
  labels:
    {{- include "towerfeed.labels" . | nindent 4 }}
spec:
  rayVersion: {{ .Values.rayVersion | quote }}
  authOptions: {mode: token, secretName: {{ include "towerfeed.secret" . | quote }}}
  upgradeStrategy: {type: Recreate}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 60
    securityContext:
      {{- include "towerfeed.containerSecurity" . | nindent 6 }}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
      disable-usage-stats: "true"
      object-store-memory: "100000000" # no row passes through it
    template:
      metadata:
        labels:
          {{- include "towerfeed.selector" . | nindent 10 }}
          app.kubernetes.io/component: coordinator
      spec:
        {{- include "towerfeed.pod" (list . .Values.head) | nindent 8 }}
        shareProcessNamespace: true
        # A Ray driver must be on a node, so the coordinator is in the head's pod. As a sidecar it is started again
        # when it ends, whatever KubeRay makes the pod's own policy.
        initContainers:
          - name: coordinator
            restartPolicy: Always
            {{- include "towerfeed.container" . | nindent 12 }}
            command: [towerfeed, serve]
            env:
              - {name: TOWERFEED_RAY_ADDRESS, value: "127.0.0.1:6379"}
              - {name: TOWERFEED_HOST, value: 0.0.0.0}
              - {name: TOWERFEED_PORT, value: "{{ .Values.coordinator.port }}"}
              - {name: TOWERFEED_METRICS_PORT, value: "{{ .Values.coordinator.metricsPort }}"}
              - {name: TOWERFEED_LOG_FORMAT, value: {{ .Values.coordinator.logFormat }}}
              - {name: TOWERFEED_MIN_WORKERS, value: "{{ int $workers.min }}"}
              - {name: TOWERFEED_MAX_WORKERS, value: "{{ int $workers.max }}"}
              - {name: TOWERFEED_CPUS_PER_WORKER, value: "{{ $workers.cpusPerWorker }}"}
              - {name: TOWERFEED_WORKER_PORTS, value: "{{ $workers.firstPort }}-{{ include "towerfeed.lastPort" . }}"}
              - {name: TOWERFEED_QUEUE_MB, value: "{{ int $workers.queueMi }}"}
              - {name: TOWERFEED_CACHE_DIR, value: /var/cache/towerfeed}
              # In GB against a volume in GiB, which leaves room for the cache to overshoot.
              - {name: TOWERFEED_CACHE_GB, value: "{{ .Values.cache.sizeGi }}"}
              - name: TOWERFEED_TOKEN
                valueFrom:
                  secretKeyRef: {name: {{ include "towerfeed.secret" . | quote }}, key: token}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: {{ include "towerfeed.secret" . | quote }}, key: auth_token}
              {{- if .Values.tls.secretName }}
              - {name: TOWERFEED_TLS_CERT, value: /etc/towerfeed/tls.crt}
              - {name: TOWERFEED_TLS_KEY, value: /etc/towerfeed/tls.key}
              {{- end }}
              {{- with .Values.coordinator.env }}
              {{- toYaml . | nindent 14 }}
              {{- end }}
            ports:
              - {name: grpc, containerPort: {{ .Values.coordinator.port }}}
              - {name: metrics, containerPort: {{ .Values.coordinator.metricsPort }}}
            {{- /* Kubernetes' gRPC probes cannot speak TLS. */}}
            {{- $probe := ternary "grpc" "tcpSocket" (empty .Values.tls.secretName) }}
            readinessProbe: { {{- $probe }}: {port: {{ .Values.coordinator.port }}}, periodSeconds: 2, timeoutSeconds: 5}
            livenessProbe: { {{- $probe }}: {port: {{ .Values.coordinator.port }}}, timeoutSeconds: 5, failureThreshold: 6}
            resources: {{ toJson .Values.coordinator.resources }}
            volumeMounts:
              {{- include "towerfeed.rayMounts" . | nindent 14 }}
              {{- if .Values.tls.secretName }}
              - {name: tls, mountPath: /etc/towerfeed, readOnly: true}
              {{- end }}
        containers:
          - name: ray-head
            {{- include "towerfeed.container" . | nindent 12 }}
            ports:
              - {name: gcs-server, containerPort: 6379}
            {{- include "towerfeed.portProbes" 6379 | nindent 12 }}
            resources: {{ toJson .Values.head.resources }}
            volumeMounts:
              {{- include "towerfeed.rayMounts" . | nindent 14 }}
        volumes:
          {{- include "towerfeed.rayVolumes" . | nindent 10 }}
          {{- with .Values.tls.secretName }}
          - {name: tls, secret: {secretName: {{ quote . }}}}
          {{- end }}
  workerGroupSpecs:
    - groupName: workers
      minReplicas: {{ div (add $workers.min $workers.perPod -1) $workers.perPod }}
      maxReplicas: {{ div (add $workers.max $workers.perPod -1) $workers.perPod }}
      rayStartParams:
        num-cpus: "{{ $cpus }}"
        node-manager-port: "6380"
        object-store-memory: "100000000"
      template:
        metadata:
          labels:
            {{- include "towerfeed.selector" . | nindent 12 }}
            app.kubernetes.io/component: worker
          annotations: {{ toJson $workers.podAnnotations }}
        spec:
          {{- include "towerfeed.pod" (list . $workers) | nindent 10 }}
          serviceAccountName: {{ quote $workers.serviceAccountName }}
          automountServiceAccountToken: false # jobs are code that these pods run
          containers:
            - name: ray-worker
              {{- include "towerfeed.container" . | nindent 14 }}
              env: {{ toJson $workers.env }}
              {{- include "towerfeed.portProbes" 6380 | nindent 14 }}
              resources:
                requests: {cpu: "{{ $cpus }}", memory: {{ $memory }}}
                limits: {memory: {{ $memory }}}
              volumeMounts:
                {{- include "towerfeed.rayMounts" . | nindent 16 }}
                - {name: cache, mountPath: /var/cache/towerfeed}
                {{- if .Values.data.volume }}
                - {name: data, mountPath: {{ quote .Values.data.mountPath }}, readOnly: true}
                {{- end }}
          volumes:
            {{- include "towerfeed.rayVolumes" . | nindent 12 }}
            - name: cache
              {{- $emptyDir := dict "emptyDir" (dict "sizeLimit" (printf "%dGi" (int .Values.cache.sizeGi))) }}
              {{- .Values.cache.volume | default $emptyDir | toYaml | nindent 14 }}
            {{- with .Values.data.volume }}
            - name: data
              {{- toYaml . | nindent 14 }}
            {{- end }}
