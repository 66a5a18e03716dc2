{{- $name := include "blockscale.name" . }}
{{- $job := include "blockscale.prometheusJob" . }}
{{- $labels := merge (include "blockscale.labels" (list . "monitoring") | fromYaml) .Values.monitoring.labels }}
{{- $hasServers := or .Values.replicas .Values.autoscaling.enabled }}
{{- $hasOperator := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/ServiceMonitor" }}
{{- if and .Values.monitoring.serviceMonitor $hasOperator }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "blockscale.selector" (list . "headless") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $job }}}
{{- end }}
{{- $hasRules := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule" }}
{{- if and .Values.monitoring.alerts $hasRules $hasServers }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="blockscale"` (printf "job=%q" $job) | nindent 2 }}
{{- end }}
{{- if and .Values.monitoring.dashboard $hasServers }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    grafana_dashboard: "1"
    {{- include "blockscale.labels" (list . "monitoring") | nindent 4 }}
data:
  blockscale.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
