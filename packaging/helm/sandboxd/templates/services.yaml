apiVersion: v1
kind: Service
metadata:
  name: {{ include "sandboxd.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandboxd.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "sandboxd.selector" . | nindent 4 }}
  ports:
    - {name: api, port: {{ .Values.port }}, targetPort: api}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "sandboxd.name" . }}-peers
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sandboxd.labels" . | nindent 4 }}
    app.kubernetes.io/component: peers
spec:
  clusterIP: None
  # A node whose pod is starting still has its sandboxes.
  publishNotReadyAddresses: true
  selector: {{- include "sandboxd.selector" . | nindent 4 }}
  ports:
    - {name: api, port: {{ .Values.port }}, targetPort: api}
