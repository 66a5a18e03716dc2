# The fields of the Prometheus Operator's two kinds that the chart uses. Any other is an error.
ServiceMonitor:
  type: object
  required: [selector, endpoints]
  properties:
    selector:
      type: object
      properties:
        matchLabels: &strings {type: object, additionalProperties: {type: string}}
    endpoints:
      type: array
      items:
        type: object
        properties:
          port: {type: string}
          interval: &duration {type: string, pattern: "^([0-9]+(ms|[smhdwy]))+$"}
          relabelings:
            type: array
            items:
              type: object
              properties:
                action: {type: string, enum: [replace, keep, drop]}
                targetLabel: {type: string}
                replacement: {type: string}
PrometheusRule:
  type: object
  properties:
    groups:
      type: array
      items:
        type: object
        required: [name]
        properties:
          name: {type: string, minLength: 1}
          rules:
            type: array
            items:
              type: object
              required: [expr]
              properties:
                alert: {type: string}
                expr: {type: string}
                for: *duration
                labels: *strings
                annotations: *strings
