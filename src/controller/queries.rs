//! Deletes the FlexQueries and FlexAnswers that `kubectl flexor` has left, as when it was interrupted.

use std::{fmt::Debug, time::Duration};

use flexor_api::{FlexAnswer, FlexQuery};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams},
};
use serde::de::DeserializeOwned;

use crate::cluster::{ApiError, call};

const PERIOD: Duration = Duration::from_secs(60);
/// The agents of the largest cluster answer well within this time.
const MAX_AGE: SignedDuration = SignedDuration::from_mins(3);

pub async fn delete_abandoned(client: &Client) {
    loop {
        let outcome = async {
            delete_old::<FlexQuery>(client).await?;
            // A query can be deleted in a way that leaves its answers.
            delete_old::<FlexAnswer>(client).await
        };
        if let Err(error) = outcome.await {
            tracing::warn!(%error, "cannot delete old queries");
        }
        tokio::time::sleep(PERIOD).await;
    }
}

async fn delete_old<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned>(
    client: &Client,
) -> Result<(), ApiError> {
    let api = Api::<K>::all(client.clone());
    for object in call(api.list_metadata(&ListParams::default())).await? {
        if (object.creation_timestamp())
            .is_some_and(|created| Timestamp::now().duration_since(created.0) > MAX_AGE)
        {
            call(api.delete_opt(&object.name_any(), &DeleteParams::background())).await?;
        }
    }
    Ok(())
}
