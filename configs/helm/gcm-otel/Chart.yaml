apiVersion: v2
name: gcm-otel
description: Takes a GPU node from fault to healthy again.
type: application
version: 0.1.0
appVersion: 0.1.0
