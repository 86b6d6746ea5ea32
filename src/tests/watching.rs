//! Why Flexor has a watch of its own.

use flexor_api::FlexDriver;
use futures::StreamExt;
use kube::{Api, runtime::watcher};
use serde_json::json;

use super::mock_api::MockApi;
use crate::cluster::informer::{
    Change, {self},
};

#[tokio::test]
async fn one_undecodable_object_fails_the_list_of_kubes_watcher_but_not_of_flexors() {
    let mock = MockApi::default();
    for (name, plugin) in [("a", "None"), ("b", "Novel"), ("c", "None")] {
        let spec = json!({"driver": "a/b", "source": {}, "kubeletPlugin": plugin});
        mock.apply(&format!("flexdrivers/{name}"), json!({"spec": spec}));
    }
    let api = Api::<FlexDriver>::all(mock.client());

    let events: Vec<_> = watcher(api.clone(), informer::all())
        .take(6)
        .collect()
        .await;
    assert!(
        events
            .iter()
            .all(|event| matches!(event, Ok(watcher::Event::Init) | Err(_))),
        "{events:?}"
    );

    let (sender, mut lists) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(informer::run(api, informer::all(), move |change| {
        if let Change::Listed(drivers) = change {
            sender.send(drivers.len()).unwrap();
        }
    }));
    assert_eq!(lists.recv().await, Some(3));
}
