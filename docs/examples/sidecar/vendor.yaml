# Stands for what the vendor ships: a webhook shaped like Windows gMSA's.
apiVersion: apps/v1
kind: Deployment
metadata: {name: gmsa, namespace: gmsa}
spec:
  selector:
    matchLabels: {app: gmsa}
  template:
    metadata:
      labels: {app: gmsa}
    spec:
      containers:
        - name: webhook
          image: gmsa-webhook:1
          env:
            - {name: TLS_CRT, value: /tls/tls.crt}
            - {name: TLS_KEY, value: /tls/tls.key}
          ports:
            - containerPort: 8443
          readinessProbe:
            tcpSocket: {port: 8443}
            periodSeconds: 2
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: gmsa-tls}}
---
apiVersion: v1
kind: Service
metadata: {name: gmsa, namespace: gmsa}
spec:
  selector: {app: gmsa}
  ports:
    - {port: 443, targetPort: 8443}
