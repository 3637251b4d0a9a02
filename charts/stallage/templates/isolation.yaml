{{- /* Isolation can break what already runs, so it is never switched on for existing Spaces unasked. */}}
{{- if not .Values.isolation }}
{{- $spaces := list }}
{{- range (lookup "v1" "Namespace" "" "").items }}
{{- $name := .metadata.name }}
{{- $labels := .metadata.labels | default dict }}
{{- $reserved := or (eq $name "default" $.Release.Namespace) (hasPrefix "kube-" $name) }}
{{- if and (get $labels "kiosk.sh/account") (not (or $reserved .metadata.deletionTimestamp (hasKey $labels "stallage.dev/isolated"))) }}
{{- $spaces = append $spaces $name }}
{{- end }}
{{- end }}
{{- if $spaces }}
{{- fail (printf `choose the value "isolation". Nothing has been changed. Spaces that have never been isolated: %d, such as %s.
  --set isolation=warn     changes nothing in them. Requests that isolation would refuse get a warning, and "stallage doctor" lists what would break. Members can still reach the node and other Accounts.
  --set isolation=enforce  isolates them at once. Running pods stay, but new ones must meet Pod Security "baseline", and other Accounts' pods cannot connect. An Account's spec.isolation makes exceptions.` (len $spaces) (first $spaces)) }}
{{- end }}
{{- end }}
