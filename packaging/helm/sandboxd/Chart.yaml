apiVersion: v2
name: sandboxd
description: Recycled Firecracker microVMs for reinforcement-learning rollouts, on every metal node
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.26.0-0"
