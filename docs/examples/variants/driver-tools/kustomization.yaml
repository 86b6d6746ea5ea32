# The ready-made drivers, with their tools in an image. In your own copy, write the path to your checkout.
resources: [../../../../manifests/drivers]
components: [../../../../manifests/components/driver-tools]
images: [{name: flexor.invalid/driver-tools, newName: registry.example/driver-tools}]
