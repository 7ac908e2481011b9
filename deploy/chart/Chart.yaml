apiVersion: v2
name: edgegate
description: Makes KubeEdge nodes behave like any other kubelet, with verification on and nothing changed on the edge
type: application
version: 0.1.0
appVersion: 0.1.0
# Certificate requests have a lifetime from 1.22 on.
kubeVersion: ">=1.22.0-0"
keywords: [kubeedge, kubelet, tls, gateway]
