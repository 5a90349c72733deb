apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "sandboxd.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandboxd.labels" . | nindent 4 }}
data:
  config.json: {{ include "sandboxd.config" . | toJson }}
{{- if not .Values.tokens.existingSecret }}
{{- $before := (lookup "v1" "Secret" .Release.Namespace (include "sandboxd.tokens" .)).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "sandboxd.tokens" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandboxd.labels" . | nindent 4 }}
data:
  {{- range $scope := list "admin" "sandboxes" "run_code" }}
  {{- /* Hex, since E2B's SDK takes no other key. */}}
  {{ $scope }}: {{ get $before $scope | default (randBytes 32 | sha256sum | trunc 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
