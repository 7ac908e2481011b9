apiVersion: v2
name: edgegate
description: Makes KubeEdge nodes behave like any other kubelet, with verification on and nothing changed on the edge
type: application
# A release replaces this with the version in Cargo.toml, and adds its image as annotations.
version: 0.0.0
# Certificate requests have a lifetime from 1.22 on.
kubeVersion: ">=1.22.0-0"
keywords: [kubeedge, kubelet, tls, gateway]
