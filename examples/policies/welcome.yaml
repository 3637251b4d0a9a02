# Every pod in every Space gets this annotation, on create and on update.
apiVersion: stallage.dev/v1alpha1
kind: AccountPolicy
metadata: {name: welcome}
spec:
  mutate:
  - {resources: [pods], annotations: {welcome-message: "hello ${ACCOUNT}"}}
