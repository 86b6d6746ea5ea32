# Lets Argo CD read a FlexDriver's health. Merge the key into your own argocd-cm.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.flexor.dev_FlexDriver: |
    local health = {status = "Progressing", message = "Waiting for the controller"}
    if obj.status ~= nil and obj.status.observedGeneration == obj.metadata.generation then
      for _, condition in ipairs(obj.status.conditions) do
        if condition.type == "Ready" then health.message = condition.message end
        if condition.status == "True" and condition.type == "Ready" then health.status = "Healthy" end
        if condition.status == "True" and condition.type == "Degraded" then health.status = "Degraded" end
      end
    end
    return health
