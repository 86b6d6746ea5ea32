# Helm values that install flexor/local, and make its StorageClass the cluster's default.
drivers:
  local: {enabled: true}
storageClasses:
  local: {driver: flexor/local, default: true}
