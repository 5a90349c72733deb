{{- $name := include "sandboxd.name" . }}
{{- define "sandboxd.hook" -}}
name: {{ include "sandboxd.name" . }}-uninstall
namespace: {{ .Release.Namespace | quote }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "sandboxd.hook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "sandboxd.hook" . | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ $name }}]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "sandboxd.hook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-uninstall}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-uninstall, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "sandboxd.hook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}-uninstall
      # As the daemons have it, so that it reaches Kubernetes wherever they do.
      hostNetwork: true
      nodeSelector: {kubernetes.io/os: linux, kubernetes.io/arch: amd64}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: uninstall
          {{- include "sandboxd.image" . | nindent 10 }}
          args: [uninstall, {{ $name }}, {{ printf "--timeout=%v" .Values.uninstallTimeout | quote }}]
          env: {{- include "sandboxd.env" . | trim | nindent 12 }}
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
