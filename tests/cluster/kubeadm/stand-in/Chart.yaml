apiVersion: v2
name: cloudcore
description: Stands in for KubeEdge's chart in the tests, with the same object names, labels and ports.
version: 0.1.0
