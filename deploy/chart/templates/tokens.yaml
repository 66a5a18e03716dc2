{{- if and .Values.tokens.enabled (not (or .Values.insecure .Values.tokens.existingSecret)) }}
{{- $name := include "blockscale.tokensSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "blockscale.labels" (list . "server") | nindent 4 }}
data:
  {{- range .Values.tokens.clients }}
  {{ quote . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
