{{- if not .Values.tokens.existingSecret }}
{{- $name := include "gcm-otel.tokens" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  {{- range list "agent" "operator" "viewer" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 43 | b64enc) | quote }}
  {{- end }}
{{- end }}
