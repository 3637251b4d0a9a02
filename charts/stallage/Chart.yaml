apiVersion: v2
name: stallage
description: Multi-tenancy for Kubernetes, with Accounts, self-service Spaces and exact shared quotas
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [multi-tenancy, namespaces, quota, kiosk]
icon: "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 8 8'%3E%3Cpath d='M1 1h6l1 2H0zM1 3h1v4H1zM6 3h1v4H6zM1 5h6v1H1z'/%3E%3C/svg%3E"
