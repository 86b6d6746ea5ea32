use std::sync::{Mutex, PoisonError, RwLock};

use super::{Value, api, becomes, json, merged, text, until};

/// Held for writing by a test that disturbs the nodes or Flexor itself.
static CLUSTER: RwLock<()> = RwLock::new(());

/// One test's namespace, and the cluster-scoped objects that go with it.
pub struct Case {
    /// Also the vendor of its drivers, and the start of its cluster-scoped names.
    pub name: String,
    owned: Mutex<Vec<(String, String)>>,
    _turn: Box<dyn Sync>,
}

impl Case {
    pub fn new(name: &str) -> Self {
        Self::begin(name, Box::new(CLUSTER.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// A second namespace for a test that has its turn already.
    pub fn beside(name: &str) -> Self {
        Self::begin(name, Box::new(()))
    }

    pub fn alone(name: &str) -> Self {
        let turn = CLUSTER.write().unwrap_or_else(PoisonError::into_inner);
        // Their probes would be steps that a test of fail points does not expect.
        for driver in ["git", "glusterfs", "loop", "block"] {
            api::delete("FlexDriver", "", &format!("flexor-{driver}"));
        }
        // What earlier tests deleted must have gone.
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
        Self::begin(name, Box::new(turn))
    }

    fn begin(name: &str, turn: Box<dyn Sync>) -> Self {
        let case =
            Self { name: format!("{name}-{:04x}", fastrand::u16(..)), owned: Mutex::default(), _turn: turn };
        case.create("Namespace", &case.name, json!({}));
        until(|| case.get("ServiceAccount", "default"), |account| !account.is_null());
        case
    }

    pub fn try_create(&self, kind: &str, name: &str, body: Value) -> Result<Value, String> {
        let created =
            api::create(&self.name, merged(json!({"kind": kind, "metadata": {"name": name}}), body))?;
        if !api::is_namespaced(kind) {
            self.owned.lock().unwrap().push((kind.to_owned(), name.to_owned()));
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
        self.patch(kind, name, json!({if kind == "Secret" { "stringData" } else { "data" }: data}));
    }

    pub fn get(&self, kind: &str, name: &str) -> Value {
        api::get(kind, &self.name, name)
    }

    #[track_caller]
    pub fn patch(&self, kind: &str, name: &str, patch: Value) -> Value {
        api::patch(kind, &self.name, name, patch).unwrap()
    }

    /// Returns once it has gone.
    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        api::delete(kind, &self.name, name);
        becomes(|| self.get(kind, name), Value::Null);
    }

    /// Each event about the object, as "reason: message".
    pub fn events(&self, name: &str) -> Vec<String> {
        let events = api::list("Event", &self.name, &format!("fieldSelector=involvedObject.name={name}"));
        events
            .iter()
            .map(|event| format!("{}: {}", text(&event["reason"]), text(&event["message"])))
            .collect()
    }

    #[track_caller]
    pub fn event(&self, name: &str, part: &str) -> String {
        let find = |events: &Vec<String>| events.iter().find(|event| event.contains(part)).cloned();
        find(&until(|| self.events(name), |events| find(events).is_some())).unwrap()
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        // Faster than the namespace controller, which leaves pods their share of the nodes meanwhile.
        api::delete("Pod", &self.name, "");
        for (kind, name) in self.owned.get_mut().unwrap_or_else(PoisonError::into_inner) {
            api::delete(kind, "", name);
        }
    }
}
