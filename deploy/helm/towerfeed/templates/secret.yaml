{{- if not .Values.existingSecret }}
{{- /* Read back on an upgrade, so that trainers which are running stay welcome. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "towerfeed.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "towerfeed.name" . }}
  labels:
    {{- include "towerfeed.labels" . | nindent 4 }}
type: Opaque
data:
  token: {{ $kept.token | default (randAlphaNum 48 | b64enc) | quote }}
  auth_token: {{ $kept.auth_token | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
