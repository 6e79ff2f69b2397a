apiVersion: apps/v1
kind: Deployment
metadata: {name: gmsa, namespace: gmsa}
spec:
  template:
    spec:
      containers:
        - name: webhook-guard
          image: webhook-guard
          args: [serve, --config, /etc/webhook-guard/config.yaml]
          ports:
            - {name: guard, containerPort: 10643}
            - {name: guard-admin, containerPort: 10690}
          readinessProbe:
            httpGet: {path: /readyz, port: guard-admin}
          livenessProbe:
            httpGet: {path: /livez, port: guard-admin}
          resources:
            requests: {cpu: 25m, memory: 64Mi}
            limits: {memory: 384Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: webhook-guard, mountPath: /etc/webhook-guard, readOnly: true}
            # The vendor's own certificate, so that no caBundle has to change.
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: webhook-guard, configMap: {name: webhook-guard}}
---
apiVersion: v1
kind: Service
metadata:
  name: gmsa
  namespace: gmsa
  # For applying this last. Moved too early, the Service leads nowhere, and the webhook blocks its own new pod.
  labels: {webhook-guard/step: last}
spec:
  # A dead webhook makes the whole pod not ready, and that is when the guard must be reached.
  publishNotReadyAddresses: true
  ports:
    # By name, so that a pod without the guard gets no calls.
    - {port: 443, targetPort: guard}
