{{- define "sandboxd.name" -}}
{{- contains "sandboxd" .Release.Name | ternary .Release.Name (printf "%s-sandboxd" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "sandboxd.selector" -}}
app.kubernetes.io/name: sandboxd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sandboxd.labels" -}}
{{ include "sandboxd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "sandboxd.tokens" -}}
{{ .Values.tokens.existingSecret | default (printf "%s-tokens" (include "sandboxd.name" .)) }}
{{- end }}

{{- define "sandboxd.scheme" -}}
{{ empty .Values.tls.secretName | ternary "http" "https" }}
{{- end }}

{{- define "sandboxd.peers" -}}
{{ include "sandboxd.name" . }}-peers.{{ .Release.Namespace }}.svc.{{ .Values.fleet.clusterDomain }}
{{- end }}

{{- define "sandboxd.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "sandboxd.env" -}}
{{- range $name, $value := .Values.env }}
- {name: {{ $name | quote }}, value: {{ $value | toString | quote }}}
{{- end }}
{{- end }}

{{/* JSON, because Helm's toToml writes whole numbers as floats. */}}
{{- define "sandboxd.config" -}}
{{- $given := .Values.config | default dict }}
{{- range $key := list "store" "runtime_dir" "api" }}
  {{- if hasKey $given $key }}
    {{- fail (printf "config.%s is the chart's own; use the values storePath, address, port, tokens and tls" $key) }}
  {{- end }}
{{- end }}
{{- $api := dict "listen" (printf "%s:%d" .Values.address (int .Values.port)) }}
{{- if .Values.tls.secretName }}
  {{- $_ := merge $api (dict "tls_cert" "/etc/sandboxd/tls/tls.crt" "tls_key" "/etc/sandboxd/tls/tls.key") }}
  {{- if .Values.tls.hasCA }}{{ $_ := set $api "tls_ca" "/etc/sandboxd/tls/ca.crt" }}{{ end }}
{{- end }}
{{- $ours := dict "api" $api }}
{{- if .Values.fleet.enabled }}{{ $_ := set $ours "fleet" (dict "dns" (include "sandboxd.peers" .)) }}{{ end }}
{{- mergeOverwrite $ours (deepCopy $given) | toJson }}
{{- end }}
