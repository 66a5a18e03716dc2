{{- $server := list . "server" }}
# One address, for clients that open a connection and leave it to Kubernetes where it goes.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "blockscale.name" . }}
  labels: {{- include "blockscale.labels" $server | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "blockscale.selector" $server | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# The address of every ready pod, for clients that spread their calls, and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "blockscale.name" . }}-headless
  labels: {{- include "blockscale.labels" (list . "headless") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "blockscale.selector" $server | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
