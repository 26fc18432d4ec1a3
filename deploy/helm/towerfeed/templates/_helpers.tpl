{{/* Short enough for the suffixes that KubeRay adds. */}}
{{- define "towerfeed.name" -}}
{{ ternary .Release.Name (printf "%s-towerfeed" .Release.Name) (contains "towerfeed" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "towerfeed.secret" -}}
{{ .Values.existingSecret | default (include "towerfeed.name" .) }}
{{- end }}

{{- define "towerfeed.selector" -}}
app.kubernetes.io/part-of: towerfeed
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "towerfeed.labels" -}}
{{ include "towerfeed.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Twice a pod's workers, since one that is being replaced may still hold its port. */}}
{{- define "towerfeed.lastPort" -}}
{{ add .Values.workers.firstPort (mul 2 .Values.workers.perPod) -1 }}
{{- end }}

{{- define "towerfeed.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{- define "towerfeed.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  {{- include "towerfeed.containerSecurity" . | nindent 2 }}
{{- end }}

{{/* Takes the chart's context and the values of the head or of the workers. */}}
{{- define "towerfeed.pod" -}}
{{- $place := index . 1 -}}
enableServiceLinks: false
{{- $security := dict "runAsNonRoot" true "runAsUser" 10001 "fsGroup" 10001 "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $_ := set $security "fsGroupChangePolicy" "OnRootMismatch" }}
securityContext: {{ $place.podSecurityContext | default dict | mergeOverwrite $security | toJson }}
imagePullSecrets: {{ toJson (index . 0).Values.image.pullSecrets }}
nodeSelector: {{ toJson $place.nodeSelector }}
tolerations: {{ toJson $place.tolerations }}
affinity: {{ toJson $place.affinity }}
{{- end }}

{{/* KubeRay knows these two names, and then adds no volumes of its own. */}}
{{- define "towerfeed.rayMounts" -}}
- {name: ray-logs, mountPath: /tmp/ray}
- {name: shared-mem, mountPath: /dev/shm}
{{- end }}

{{- define "towerfeed.rayVolumes" -}}
- {name: ray-logs, emptyDir: {}}
- {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
{{- end }}

{{/* Takes a port. KubeRay's own probes need wget and Ray's dashboard. */}}
{{- define "towerfeed.portProbes" -}}
readinessProbe: {tcpSocket: {port: {{ . }}}, periodSeconds: 5}
livenessProbe: {tcpSocket: {port: {{ . }}}, initialDelaySeconds: 60, periodSeconds: 10, failureThreshold: 6}
{{- end }}
