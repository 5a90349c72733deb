{{- $name := include "sandboxd.name" . }}
{{- $store := printf "%s/kubernetes" (trimSuffix "/" .Values.storePath) }}
{{- $runtime := "/run/sandboxd-pod" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandboxd.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "sandboxd.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels: {{- include "sandboxd.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "sandboxd.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # The probes see the node's thread ids, and the holder is started by the node's systemd.
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      # The daemon finishes its one-shot requests before it ends.
      terminationGracePeriodSeconds: 90
      nodeSelector: {{- merge (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") (.Values.nodeSelector | default dict) | toYaml | nindent 8 }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: sandboxd
          {{- include "sandboxd.image" . | nindent 10 }}
          args:
            - run
            {{- range $flag, $value := dict "firecracker" .Values.firecracker.version "from" .Values.firecracker.from "sha256" .Values.firecracker.sha256 }}
            {{- if $value }}
            - {{ printf "--%s=%s" $flag $value | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.autoscalers.hold }}
            - {{ printf "--hold-for=%v" .Values.autoscalers.releaseAfter | quote }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NODE_STORE
              value: {{ $store }}
            - name: NODE_RUNTIME_DIR
              value: {{ $runtime }}
            {{- include "sandboxd.env" . | trim | nindent 12 }}
          ports:
            - name: api
              containerPort: {{ .Values.port }}
          lifecycle:
            # The Service drops a pod only as it is told to stop, and connections would be refused meanwhile.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            privileged: true
          resources: {{ toJson .Values.resources }}
          {{- $probes := dict "startupProbe" (list 2 600) "readinessProbe" (list 5 3) "livenessProbe" (list 15 6) }}
          {{- range $probe, $pace := $probes }}
          {{ $probe }}:
            httpGet:
              path: /healthz
              port: api
              scheme: {{ include "sandboxd.scheme" $ | upper }}
            periodSeconds: {{ first $pace }}
            failureThreshold: {{ last $pace }}
            timeoutSeconds: {{ $.Values.probeTimeoutSeconds }}
          {{- end }}
          volumeMounts:
            - {name: store, mountPath: /var/lib/sandboxd}
            - {name: runtime, mountPath: /run/sandboxd}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: drop-ins, mountPath: /etc/sandboxd/conf.d}
            - {name: chart, mountPath: /etc/sandboxd/chart, readOnly: true}
            - {name: tokens, mountPath: /etc/sandboxd/tokens, readOnly: true}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/sandboxd/tls, readOnly: true}
            {{- end }}
            {{- if .Values.registrySecret }}
            - {name: registries, mountPath: /etc/sandboxd/registries, readOnly: true}
            {{- end }}
      volumes:
        - name: store
          hostPath: {path: {{ $store }}, type: DirectoryOrCreate}
        - name: runtime
          hostPath: {path: {{ $runtime }}, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: drop-ins
          emptyDir: {medium: Memory}
        - name: chart
          configMap: {name: {{ $name }}}
        {{- range $volume, $secret := dict "tokens" (include "sandboxd.tokens" .) "tls" .Values.tls.secretName "registries" .Values.registrySecret }}
        {{- if $secret }}
        - name: {{ $volume }}
          secret: {secretName: {{ $secret | quote }}, defaultMode: 256}
        {{- end }}
        {{- end }}
