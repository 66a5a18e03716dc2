{{- if .Values.networkPolicy.enabled }}
{{- $loadTest := include "blockscale.selector" (list . "load") | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "blockscale.name" . }}
  labels: {{- include "blockscale.labels" (list . "server") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "blockscale.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    # A pod's own node, and so its probes, always gets in. Nobody else may fill the health port.
    - ports: [{port: 50051}]
      from: {{ dict "podSelector" (dict "matchLabels" $loadTest) | append .Values.networkPolicy.clients | toJson }}
    {{- /* A rule with no peers would let everyone in. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: 9464}]
      from: {{ toJson . }}
    {{- end }}
  {{- with .Values.networkPolicy.egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
