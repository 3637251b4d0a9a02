apiVersion: tenancy.kiosk.sh/v1alpha1
kind: Space
metadata:
  name: blue-web
spec:
  account: blue   # may be left out by a member of just one Account
