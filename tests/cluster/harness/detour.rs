//! A proxy that replaces the API server's address in a node's kubeconfig, and forwards connections
//! until a test tells it to fail. The agent reloads that file, but the running kubelet does not.

use std::fs;

use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinHandle,
};

use super::{NODE1, api};

const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const API: &str = "10.96.0.1";

/// A TCP proxy between the agent on node1 and the API server. It passes TLS through.
pub struct ApiProxy {
    silence: watch::Sender<()>,
    original: String,
    server: JoinHandle<()>,
}

impl ApiProxy {
    pub fn start() -> Self {
        let listener = api::RUNTIME.block_on(TcpListener::bind((API, 0))).unwrap();
        let (original, address) = (
            NODE1.read(KUBECONFIG).unwrap(),
            listener.local_addr().unwrap(),
        );
        let changed =
            original.replace(&format!("https://{API}:443"), &format!("https://{address}"));
        fs::write(NODE1.path(KUBECONFIG), changed).unwrap();
        let (silence, receiver) = watch::channel(());
        let proxy = Self {
            silence,
            original,
            server: api::RUNTIME.spawn(forward(listener, receiver)),
        };
        // Restart the agent, or its open watches would stay connected directly to the API server.
        NODE1.crash_agent();
        proxy
    }

    /// The connections that are open now stay open, but carry no more data.
    pub fn silence(&self) {
        self.silence.send_replace(());
    }
}

impl Drop for ApiProxy {
    fn drop(&mut self) {
        fs::write(NODE1.path(KUBECONFIG), &self.original).unwrap();
        self.server.abort();
        if !std::thread::panicking() {
            NODE1.crash_agent();
        }
    }
}

async fn forward(listener: TcpListener, mut silence: watch::Receiver<()>) {
    while let Ok((mut client, _)) = listener.accept().await {
        silence.mark_unchanged();
        let mut silence = silence.clone();
        tokio::spawn(async move {
            let mut server = TcpStream::connect((API, 443)).await.unwrap();
            tokio::select! {
                _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                Ok(()) = silence.changed() => while silence.changed().await.is_ok() {},
            }
        });
    }
}
