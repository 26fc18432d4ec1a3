{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "towerfeed.name" . }}-dashboard
  labels:
    {{- include "towerfeed.labels" . | fromYaml | merge (deepCopy .Values.dashboard.labels) | toYaml | nindent 4 }}
data:
  towerfeed.json: |
    {{- .Files.Get "dashboards/towerfeed.json" | nindent 4 }}
{{- end }}
