# The tutorial's stand-in for a vendor's webhook. It denies privileged pods.
apiVersion: apps/v1
kind: Deployment
metadata: {name: pod-policy, namespace: pod-policy}
spec:
  selector:
    matchLabels: {app: pod-policy}
  template:
    metadata:
      labels: {app: pod-policy}
    spec:
      containers:
        - name: webhook
          image: webhook-guard:0.1.0
          args: [demo, --webhook, /tls]
          readinessProbe: {tcpSocket: {port: 8443}, periodSeconds: 1}
          volumeMounts:
            - {name: tls, mountPath: /tls}
      volumes:
        - {name: tls, secret: {secretName: pod-policy-tls}}
---
apiVersion: v1
kind: Service
metadata: {name: pod-policy, namespace: pod-policy}
spec:
  selector: {app: pod-policy}
  ports: [{port: 443, targetPort: 8443}]
