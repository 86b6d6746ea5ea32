apiVersion: v2
name: flexor
description: FlexVolume drivers as resources and as CSI, and live projected volumes
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
annotations:
  artifacthub.io/license: Apache-2.0
