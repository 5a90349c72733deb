{{- $name := include "sandboxd.name" . }}
{{- define "sandboxd.monitored" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "sandboxd.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  {{- include "sandboxd.monitored" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "sandboxd.selector" . | nindent 6 }}
      app.kubernetes.io/component: peers
  endpoints:
    - port: api
      scheme: {{ include "sandboxd.scheme" . }}
      authorization:
        credentials: {name: {{ include "sandboxd.tokens" . | quote }}, key: sandboxes}
      {{- with .Values.tls.secretName }}
      tlsConfig:
        serverName: {{ include "sandboxd.peers" $ }}
        {{- if $.Values.tls.hasCA }}
        ca:
          secret: {name: {{ . | quote }}, key: ca.crt}
        {{- end }}
      {{- end }}
      relabelings:
        # The daemon's own label `node` is a NUMA node.
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: host}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  {{- include "sandboxd.monitored" . | nindent 2 }}
spec: {{- .Files.Get "alerts.yaml" | replace "$RELEASE" (printf "job=%q, namespace=%q" (printf "%s-peers" $name) .Release.Namespace) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  {{- include "sandboxd.monitored" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  sandboxd.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
