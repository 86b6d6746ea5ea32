//! Gives each test its own namespace, and deletes the test's objects when the test ends.

use std::sync::{Mutex, PoisonError, RwLock};

use super::{Value, api, becomes, json, merged, text, until, until_or_explain};

/// A test that disrupts the nodes or Flexor itself holds this lock for writing. Other tests hold it
/// for reading.
static CLUSTER: RwLock<()> = RwLock::new(());

/// The namespace of one test, and the cluster-scoped objects that are deleted with it.
pub struct Case {
    /// The namespace's name. It is also the vendor name of the test's drivers, and the prefix of
    /// the test's cluster-scoped objects.
    pub name: String,
    owned: Mutex<Vec<(String, String)>>,
    _cluster_lock: Box<dyn Sync>,
}

impl Case {
    pub fn new(name: &str) -> Self {
        Self::begin(
            name,
            Box::new(CLUSTER.read().unwrap_or_else(PoisonError::into_inner)),
        )
    }

    /// Creates a second namespace for a test that already holds the cluster lock.
    pub fn additional(name: &str) -> Self {
        Self::begin(name, Box::new(()))
    }

    pub fn exclusive(name: &str) -> Self {
        let cluster_lock = CLUSTER.write().unwrap_or_else(PoisonError::into_inner);
        // Remove the ready-made drivers. A fail point test would count their probes as steps that
        // it does not expect.
        for driver in [
            "git",
            "glusterfs",
            "loop",
            "block",
            "local",
            "lvm",
            "nfs",
            "smb",
            "rclone",
        ] {
            api::delete("FlexDriver", "", &format!("flexor-{driver}"));
        }
        // Wait until the objects that earlier tests deleted are gone.
        for path in [
            "/api/v1/pods".to_owned(),
            api::path("FlexDriver", "", ""),
            api::path("VolumeAttachment", "", ""),
        ] {
            becomes(
                || {
                    api::send(http::Method::GET, &path, &Value::Null)
                        .unwrap()
                        .contains("\"deletionTimestamp\":\"")
                },
                false,
            );
        }
        Self::begin(name, Box::new(cluster_lock))
    }

    fn begin(name: &str, cluster_lock: Box<dyn Sync>) -> Self {
        let case = Self {
            name: format!("{name}-{:04x}", fastrand::u16(..)),
            owned: Mutex::default(),
            _cluster_lock: cluster_lock,
        };
        case.create("Namespace", &case.name, json!({}));
        until(
            || case.get("ServiceAccount", "default"),
            |account| !account.is_null(),
        );
        case
    }

    pub fn try_create(&self, kind: &str, name: &str, body: Value) -> Result<Value, String> {
        let created = api::create(
            &self.name,
            merged(json!({"kind": kind, "metadata": {"name": name}}), body),
        )?;
        if !api::is_namespaced(kind) {
            self.owned
                .lock()
                .unwrap()
                .push((kind.to_owned(), name.to_owned()));
        }
        Ok(created)
    }

    #[track_caller]
    pub fn create(&self, kind: &str, name: &str, body: Value) -> Value {
        self.try_create(kind, name, body).unwrap()
    }

    #[track_caller]
    pub fn config_map(&self, name: &str, data: Value) {
        self.create("ConfigMap", name, json!({"data": data}));
    }

    #[track_caller]
    pub fn secret(&self, name: &str, data: Value) {
        self.create("Secret", name, json!({"stringData": data}));
    }

    /// Sets keys of a ConfigMap or a Secret.
    #[track_caller]
    pub fn edit(&self, kind: &str, name: &str, data: Value) {
        self.patch(
            kind,
            name,
            json!({if kind == "Secret" { "stringData" } else { "data" }: data}),
        );
    }

    pub fn get(&self, kind: &str, name: &str) -> Value {
        api::get(kind, &self.name, name)
    }

    #[track_caller]
    pub fn patch(&self, kind: &str, name: &str, patch: Value) -> Value {
        api::patch(kind, &self.name, name, patch).unwrap()
    }

    /// Deletes an object and waits until it is gone.
    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        api::delete(kind, &self.name, name);
        until_or_explain(
            || self.get(kind, name)["metadata"]["name"].take(),
            Value::is_null,
            || self.events(name).join("\n"),
        );
    }

    /// Returns each event about the object, as "reason: message".
    pub fn events(&self, name: &str) -> Vec<String> {
        let events = api::list(
            "Event",
            &self.name,
            &format!("fieldSelector=involvedObject.name={name}"),
        );
        events
            .iter()
            .map(|event| format!("{}: {}", text(&event["reason"]), text(&event["message"])))
            .collect()
    }

    #[track_caller]
    pub fn event(&self, name: &str, part: &str) -> String {
        let find = |events: &Vec<String>| events.iter().find(|event| event.contains(part)).cloned();
        find(&until(
            || self.events(name),
            |events| find(events).is_some(),
        ))
        .unwrap()
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        // Deleting the pods here is faster than waiting for the namespace controller. Until they
        // are deleted, the pods take up room on the nodes.
        api::delete("Pod", &self.name, "");
        for (kind, name) in self.owned.get_mut().unwrap_or_else(PoisonError::into_inner) {
            api::delete(kind, "", name);
        }
    }
}
