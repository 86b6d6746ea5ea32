//! Sends plain JSON requests to the API server, as the cluster's administrator.

use std::sync::LazyLock;

use http::{Method, Request};
use serde_json::Value;
use tokio::runtime::Runtime;

use super::{items, text};

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
pub static CLIENT: LazyLock<kube::Client> = LazyLock::new(|| {
    let config = kube::config::Kubeconfig::read_from(super::lab_folder().join("admin.conf"));
    let config = config.expect("these tests need the test cluster: run scripts/test");
    RUNTIME.block_on(async { kube::Client::try_from(config).unwrap() })
});

/// Returns the API group and version of a kind, and whether the kind is namespaced.
fn group_of(kind: &str) -> (&'static str, bool) {
    match kind {
        "FlexDriver" | "FlexNode" | "FlexTask" | "FlexUse" => ("flexor.dev/v1alpha1", false),
        "Namespace" | "Node" | "PersistentVolume" => ("v1", false),
        "StorageClass" | "VolumeAttachment" => ("storage.k8s.io/v1", false),
        "ClusterTrustBundle" => ("certificates.k8s.io/v1beta1", false),
        "CSIStorageCapacity" => ("storage.k8s.io/v1", true),
        "Lease" => ("coordination.k8s.io/v1", true),
        "ControllerRevision" | "DaemonSet" | "Deployment" | "StatefulSet" => ("apps/v1", true),
        "Role" | "RoleBinding" => ("rbac.authorization.k8s.io/v1", true),
        "ClusterRoleBinding" => ("rbac.authorization.k8s.io/v1", false),
        "VolumeSnapshot" => ("snapshot.storage.k8s.io/v1", true),
        "VolumeSnapshotClass" | "VolumeSnapshotContent" => ("snapshot.storage.k8s.io/v1", false),
        "CustomResourceDefinition" => ("apiextensions.k8s.io/v1", false),
        "PodDisruptionBudget" => ("policy/v1", true),
        "Job" => ("batch/v1", true),
        _ => ("v1", true),
    }
}

pub fn is_namespaced(kind: &str) -> bool {
    group_of(kind).1
}

/// Returns an object's URL path. `name` may be empty, or end in a subresource or a query.
pub fn path(kind: &str, namespace: &str, name: &str) -> String {
    let (group, is_namespaced) = group_of(kind);
    let root = if group == "v1" { "api" } else { "apis" };
    let scope = if is_namespaced {
        format!("/namespaces/{namespace}")
    } else {
        String::new()
    };
    let separator = if name.is_empty() || name.starts_with('?') {
        ""
    } else {
        "/"
    };
    let (kind, plural) = match kind.strip_suffix('y') {
        Some(stem) => (stem, "ies"),
        None => (kind, if kind.ends_with('s') { "es" } else { "s" }),
    };
    format!(
        "/{root}/{group}{scope}/{}{plural}{separator}{name}",
        kind.to_lowercase()
    )
}

/// Sends a request and returns the response body. On failure, returns the API server's message.
pub fn send(method: Method, path: &str, body: &Value) -> Result<String, String> {
    let kind = if method == Method::PATCH {
        "application/merge-patch+json"
    } else {
        "application/json"
    };
    let body = if body.is_null() {
        vec![]
    } else {
        body.to_string().into_bytes()
    };
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header("content-type", kind)
        .body(body)
        .unwrap();
    let client = &*CLIENT;
    RUNTIME
        .block_on(client.request_text(request))
        .map_err(|error| match error {
            kube::Error::Api(status) => format!("{} {}", status.code, status.message),
            other => other.to_string(),
        })
}

fn parsed(answer: String) -> Value {
    serde_json::from_str(&answer).unwrap()
}

/// Returns the object, or null if it does not exist.
#[track_caller]
pub fn get(kind: &str, namespace: &str, name: &str) -> Value {
    match send(Method::GET, &path(kind, namespace, name), &Value::Null) {
        Err(error) if error.starts_with("404") => Value::Null,
        answer => parsed(answer.unwrap()),
    }
}

#[track_caller]
pub fn list(kind: &str, namespace: &str, query: &str) -> Vec<Value> {
    items(&get(kind, namespace, &format!("?{query}"))["items"])
}

pub fn create(namespace: &str, mut object: Value) -> Result<Value, String> {
    let kind = text(&object["kind"]);
    object["apiVersion"] = group_of(&kind).0.into();
    send(
        Method::POST,
        &path(&kind, namespace, "?fieldValidation=Strict"),
        &object,
    )
    .map(parsed)
}

pub fn patch(kind: &str, namespace: &str, name: &str, patch: Value) -> Result<Value, String> {
    send(Method::PATCH, &path(kind, namespace, name), &patch).map(parsed)
}

/// Deletes an object. Errors are ignored, because the object may already be gone.
pub fn delete(kind: &str, namespace: &str, name: &str) {
    let _ = send(Method::DELETE, &path(kind, namespace, name), &Value::Null);
}

pub fn condition(object: &Value, kind: &str) -> Value {
    items(&object["status"]["conditions"])
        .into_iter()
        .find(|condition| condition["type"] == kind)
        .unwrap_or_default()
}
