apiVersion: v2
name: webhook-guard
description: Keeps a broken Kubernetes admission webhook from deadlocking the cluster
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [admission, webhook, proxy]
