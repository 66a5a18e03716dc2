{{- if not (or .Values.insecure .Values.tls.existingSecret) }}
{{- $name := include "blockscale.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $days := 3650 }}

{{- /* localhost is for kubectl port-forward. */}}
{{- $names := append .Values.tls.extraNames "localhost" }}
{{- range $service := list $name (print $name "-headless") }}
{{- $qualified := print $service "." $namespace }}
{{- $names = concat $names (list $service $qualified (print $qualified ".svc") (print $qualified ".svc." $.Values.clusterDomain)) }}
{{- end }}

{{- $ca := dict }}
{{- with (lookup "v1" "Secret" $namespace (print $name "-ca")).data }}
{{- $ca = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
{{- else }}
{{- $ca = genCA (print $name " CA") $days }}
{{- end }}

{{- /* New names get a new certificate from the same CA, which clients already trust. */}}
{{- $issuedFor := print $ca.Cert $names | sha256sum }}
{{- $kept := lookup "v1" "Secret" $namespace (print $name "-tls") }}
{{- $data := $kept.data }}
{{- if ne $issuedFor (dig "metadata" "annotations" "blockscale/issued-for" "" $kept) }}
{{- $issued := genSignedCert $name (list "127.0.0.1") $names $days $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $issued.Cert) "tls.key" (b64enc $issued.Key) }}
{{- end }}
# No pod mounts this one.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-ca
  labels: {{- include "blockscale.labels" (list . "server") | nindent 4 }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-tls
  labels: {{- include "blockscale.labels" (list . "server") | nindent 4 }}
  annotations:
    blockscale/issued-for: {{ quote $issuedFor }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
