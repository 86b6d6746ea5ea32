# Flexor with live volumes alone. In your own copy, write the path to your checkout.
resources: [../../../../manifests]
components: [../../../../manifests/components/live-only]
