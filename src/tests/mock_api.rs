//! An API server in memory. It has lists, watches, patches, generations, finalizers, preconditions and the status
//! subresource. It has no validation, defaults, authorization or garbage collection: the cluster tests cover what
//! depends on those.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::{Arc, Mutex},
};

use axum::{body::Body, response::Response};
use futures::StreamExt;
use http::{Method, Request};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde_json::{Value, json};
use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct MockApi(Arc<watch::Sender<State>>);

/// Cuts a client off for ever, as if its process had died. A write has two steps: its request and its response.
#[derive(Default)]
pub struct Fuse(Mutex<Option<usize>>);

impl Fuse {
    /// Lets this many steps pass first.
    pub fn set(&self, steps: usize) {
        *self.0.lock().unwrap() = Some(steps + 1);
    }

    pub fn has_blown(&self) -> bool {
        *self.0.lock().unwrap() == Some(0)
    }

    async fn pass(&self, is_counted: bool) {
        if let Some(left) = &mut *self.0.lock().unwrap() {
            *left = left.saturating_sub(is_counted.into());
        }
        if self.has_blown() {
            std::future::pending::<()>().await;
        }
    }
}

/// A snapshot of etcd.
pub struct Backup(State);

#[derive(Clone, Default)]
struct State {
    restores: usize,
    /// The resources whose open watches hear nothing until the next restart. Each is a prefix of a name.
    silenced: Vec<&'static str>,
    restarts: usize,
    /// A request whose URL has this text is refused.
    refused: Option<&'static str>,
    /// The paths of the writes that have failed.
    missed: Vec<String>,
    objects: BTreeMap<Key, Value>,
    /// Every change so far. An object's resourceVersion is the length that this had after its last change.
    changes: Vec<(Key, &'static str, Value)>,
}

/// The resource, the namespace and the name. The last two may be empty.
type Key = [String; 3];
/// What a patch may change. A test's own patch may change everything.
#[derive(PartialEq)]
enum Part {
    All,
    Status,
    AllButStatus,
}

/// An error is an HTTP status code.
type Outcome = Result<Value, u16>;

/// Reads `resource[/namespace]/name`, as the tests write it.
fn key(path: &str) -> Key {
    match path.split('/').collect::<Vec<_>>()[..] {
        [resource, namespace, name] => [resource, namespace, name],
        [resource, name] => [resource, "", name],
        _ => [path, "", ""],
    }
    .map(str::to_owned)
}

impl MockApi {
    /// Must be called inside a runtime.
    pub fn client(&self) -> Client {
        self.client_with(Arc::default())
    }

    pub fn client_with(&self, fuse: Arc<Fuse>) -> Client {
        let api = self.clone();
        let service = tower::service_fn(move |request: Request<kube::client::Body>| {
            let (api, fuse) = (api.clone(), fuse.clone());
            async move {
                let (head, body) = request.into_parts();
                let body = serde_json::from_slice(&body.collect_bytes().await.unwrap())
                    .unwrap_or_default();
                let is_counted = head.method != Method::GET
                    && !["/events", "/leases"]
                        .iter()
                        .any(|own| head.uri.path().contains(own));
                fuse.pass(is_counted).await;
                let response = api.serve(&head.method, &head.uri, body);
                fuse.pass(is_counted).await;
                Ok::<_, Infallible>(response)
            }
        });
        Client::new(service, "default")
    }

    /// Null when there is no such object.
    pub fn get(&self, path: &str) -> Value {
        self.0
            .borrow()
            .objects
            .get(&key(path))
            .cloned()
            .unwrap_or_default()
    }

    pub fn list(&self, resource: &str) -> Vec<Value> {
        let state = self.0.borrow();
        state
            .objects
            .iter()
            .filter(|(key, _)| key[0] == resource)
            .map(|(_, object)| object.clone())
            .collect()
    }

    /// Each version that an object of the resource has had.
    pub fn history(&self, resource: &str) -> Vec<Value> {
        let state = self.0.borrow();
        let own = state.changes.iter().filter(|(key, ..)| key[0] == resource);
        own.map(|(.., object)| object.clone()).collect()
    }

    /// The events whose `involvedObject` is accepted, each as `reason: message`.
    pub fn events(&self, is_about: impl Fn(&Value) -> bool) -> Vec<String> {
        let mut all = self.list("events");
        all.retain(|event| is_about(&event["involvedObject"]));
        let line = |event: &Value| {
            ["reason", "message"]
                .map(|key| event[key].as_str().unwrap())
                .join(": ")
        };
        all.iter().map(line).collect()
    }

    /// Waits for an event that has this part, about the object with this UID.
    #[cfg(feature = "privileged-tests")]
    #[track_caller]
    pub fn event(&self, uid: &str, part: &str) -> String {
        super::waiting::line_with(|| self.events(|object| object["uid"] == uid), part)
    }

    /// Creates the object, or merges this into it.
    pub fn apply(&self, path: &str, patch: Value) -> Value {
        self.change(|state| {
            state
                .patch(key(path), &patch)
                .or_else(|_| state.create(key(path), patch))
        })
        .unwrap()
    }

    pub fn delete(&self, path: &str) {
        self.change(|state| state.delete(key(path))).unwrap();
    }

    #[cfg(feature = "privileged-tests")]
    pub fn delete_if_there(&self, path: &str) {
        let _ = self.change(|state| state.delete(key(path)));
    }

    pub fn back_up(&self) -> Backup {
        Backup(self.0.borrow().clone())
    }

    /// Puts the objects and their versions back. The open watches go silent, so each client's cache is stale.
    pub fn restore(&self, Backup(saved): Backup) {
        self.0.send_modify(|state| {
            (state.objects, state.changes) = (saved.objects, saved.changes);
            state.restores += 1;
            state.silenced = vec![""];
        });
    }

    /// Like [`Self::restore`], for a client whose other watches have already recovered.
    pub fn restore_only(&self, Backup(saved): Backup, resources: &[&'static str]) {
        let is_restored = |key: &Key| resources.contains(&&*key[0]);
        self.0.send_modify(|state| {
            state.objects.retain(|key, _| !is_restored(key));
            (state.objects).extend(
                saved
                    .objects
                    .into_iter()
                    .filter(|(key, _)| is_restored(key)),
            );
            state.silenced = resources.to_vec();
        });
    }

    /// Breaks the connections of the open watches.
    pub fn restart(&self) {
        self.0
            .send_modify(|state| (state.restarts, state.silenced) = (state.restarts + 1, vec![]));
    }

    pub fn refuse(&self, part_of_url: impl Into<Option<&'static str>>) {
        self.0
            .send_modify(|state| state.refused = part_of_url.into());
    }

    pub fn missed(&self) -> Vec<String> {
        self.0.borrow().missed.clone()
    }

    fn change(&self, work: impl FnOnce(&mut State) -> Outcome) -> Outcome {
        let mut outcome = Err(500);
        self.0.send_modify(|state| outcome = work(state));
        outcome
    }

    fn serve(&self, method: &Method, uri: &http::Uri, body: Value) -> Response {
        let parts: Vec<&str> = uri
            .path()
            .split('/')
            .skip(if uri.path().starts_with("/apis") {
                4
            } else {
                3
            })
            .collect();
        let (namespace, rest) = match &parts[..] {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            rest => ("", rest),
        };
        let name = rest
            .get(1)
            .copied()
            .or(body["metadata"]["name"].as_str())
            .unwrap_or_default();
        let key = [rest[0], namespace, name].map(str::to_owned);
        let url = reqwest::Url::parse(&format!("http://api{uri}")).unwrap();
        let query: HashMap<String, String> = url.query_pairs().into_owned().collect();
        let refused = self.0.borrow().refused;
        let outcome = match *method {
            _ if refused.is_some_and(|part| url.as_str().contains(part)) => Err(403),
            Method::GET if query.contains_key("sendInitialEvents") => Err(422),
            Method::GET if query.contains_key("watch") => return self.watch(key, query),
            Method::GET => self.0.borrow().read(&key, &query),
            Method::POST => self.change(|state| state.create(key, body)),
            Method::DELETE => self.change(|state| state.delete_if(key, &body["preconditions"])),
            _ if rest.get(2) == Some(&"status") => {
                self.change(|state| state.patch_part(key, &body, Part::Status))
            }
            _ => self.change(|state| state.patch_part(key, &body, Part::AllButStatus)),
        };
        if outcome.is_err() && method != Method::GET {
            self.0
                .send_modify(|state| state.missed.push(uri.path().to_owned()));
        }
        let (code, body) = outcome.map_or_else(
            |code| {
                let reason = match code {
                    403 => "Forbidden",
                    404 => "NotFound",
                    409 => "Conflict",
                    _ => "Invalid",
                };
                (
                    code,
                    json!({"status": "Failure", "code": code, "reason": reason, "message": reason}),
                )
            },
            |object| (200, object),
        );
        Response::builder()
            .status(code)
            .body(body.to_string().into())
            .unwrap()
    }

    fn watch(&self, scope: Key, query: HashMap<String, String>) -> Response {
        let (state, version) = (
            self.0.subscribe(),
            query["resourceVersion"].parse::<usize>().unwrap(),
        );
        let (start, restarts) = ((state, scope[0].clone(), version), self.0.borrow().restarts);
        let changes =
            futures::stream::unfold(start, move |(mut state, resource, version)| async move {
                let has_news = |state: &State| {
                    let is_silenced = state.silenced.iter().any(|own| resource.starts_with(own));
                    state.restarts != restarts || !is_silenced && state.changes.len() > version
                };
                let now = state.wait_for(has_news).await.ok()?;
                let change = (now.restarts == restarts).then(|| now.changes[version].clone());
                drop(now);
                Some((change, (state, resource, version + 1)))
            });
        let lines = changes.filter_map(move |change| {
            std::future::ready(match change {
                Some((key, kind, object)) => is_selected(&key, &object, &scope, &query)
                    .then(|| Ok(format!("{}\n", json!({"type": kind, "object": object})))),
                None => Some(Err("the connection was reset")),
            })
        });
        Response::new(Body::from_stream(lines))
    }
}

/// Knows only selectors of one term: `key`, `!key` or `key=value`.
fn is_selected(key: &Key, object: &Value, scope: &Key, query: &HashMap<String, String>) -> bool {
    let holds = |selector: &str, read: &dyn Fn(&str) -> Option<Value>| {
        query
            .get(selector)
            .is_none_or(|term| match term.split_once('=') {
                Some((name, value)) => read(name).is_some_and(|found| found == value),
                None => read(term.trim_start_matches('!')).is_some() != term.starts_with('!'),
            })
    };
    key[0] == scope[0]
        && (scope[1].is_empty() || key[1] == scope[1])
        && holds("labelSelector", &|label| {
            object["metadata"]["labels"].get(label).cloned()
        })
        && holds("fieldSelector", &|field| {
            object
                .pointer(&format!("/{}", field.replace('.', "/")))
                .cloned()
        })
}

impl State {
    fn read(&self, wanted: &Key, query: &HashMap<String, String>) -> Outcome {
        if !wanted[2].is_empty() {
            return self.objects.get(wanted).cloned().ok_or(404);
        }
        let found = self
            .objects
            .iter()
            .filter(|(key, object)| is_selected(key, object, wanted, query));
        let items: Vec<&Value> = found.map(|(_, object)| object).collect();
        Ok(json!({"metadata": {"resourceVersion": self.changes.len().to_string()}, "items": items}))
    }

    fn create(&mut self, key: Key, mut object: Value) -> Outcome {
        if self.objects.contains_key(&key) {
            return Err(409);
        }
        let metadata = json!({"metadata": {
            "name": key[2],
            "namespace": Some(&key[1]).filter(|namespace| !namespace.is_empty()),
            "uid": format!("uid-{}{:06}", self.restores, self.changes.len()),
            "generation": 1,
            "creationTimestamp": Timestamp::now(),
        }});
        json_patch::merge(&mut object, &metadata);
        Ok(self.store(key, "ADDED", object))
    }

    fn patch(&mut self, key: Key, patch: &Value) -> Outcome {
        self.patch_part(key, patch, Part::All)
    }

    /// An array is a JSON patch, and an object is a merge patch.
    fn patch_part(&mut self, key: Key, patch: &Value, part: Part) -> Outcome {
        let old = self.objects.get(&key).ok_or(404_u16)?;
        let mut new = old.clone();
        match serde_json::from_value::<json_patch::Patch>(patch.clone()) {
            Ok(steps) => json_patch::patch(&mut new, &steps).map_err(|_| 422_u16)?,
            Err(_) => json_patch::merge(&mut new, patch),
        }
        let (before, after) = (&old["metadata"], &new["metadata"]);
        if !after["resourceVersion"].is_null()
            && after["resourceVersion"] != before["resourceVersion"]
        {
            return Err(409);
        }
        if part != Part::All {
            let (rest, status) = if part == Part::Status {
                (old, &new)
            } else {
                (&new, old)
            };
            let mut fields = rest.as_object().unwrap().clone();
            fields.remove("status");
            fields.extend(
                status
                    .get("status")
                    .map(|own| ("status".to_owned(), own.clone())),
            );
            new = fields.into();
        }
        if new["spec"] != old["spec"]
            || new["metadata"]["deletionTimestamp"] != before["deletionTimestamp"]
        {
            new["metadata"]["generation"] = (before["generation"].as_u64().unwrap() + 1).into();
        }
        let is_gone = new["metadata"]["deletionTimestamp"].is_string()
            && new["metadata"]["finalizers"][0].is_null();
        Ok(self.store(key, if is_gone { "DELETED" } else { "MODIFIED" }, new))
    }

    fn delete_if(&mut self, key: Key, preconditions: &Value) -> Outcome {
        let metadata = &self.objects.get(&key).ok_or(404_u16)?["metadata"];
        let holds = |field: &&str| {
            preconditions[field].is_null() || preconditions[field] == metadata[field]
        };
        ["uid", "resourceVersion"]
            .iter()
            .all(holds)
            .then_some(())
            .ok_or(409_u16)?;
        self.delete(key)
    }

    fn delete(&mut self, key: Key) -> Outcome {
        self.patch(
            key,
            &json!({"metadata": {"deletionTimestamp": Timestamp::now()}}),
        )
    }

    fn store(&mut self, key: Key, kind: &'static str, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = (self.changes.len() + 1).to_string().into();
        match kind {
            "DELETED" => self.objects.remove(&key),
            _ => self.objects.insert(key.clone(), object.clone()),
        };
        self.changes.push((key, kind, object.clone()));
        object
    }
}
