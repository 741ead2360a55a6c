//! Pulls from a real `docker-registry` on loopback, and from a mock where tokens are needed.

use std::cell::RefCell;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::rc::Rc;

use futures_util::future::join_all;
use oci_spec::image::Arch;
use purser_wire::payload::image::{Image, ImageSource};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{Host, skopeo_copy};
use crate::layout::{Layout, digest, gzip, layer};

struct Registry {
    process: Child,
    address: String,
    folder: TempDir,
}

impl Registry {
    fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let config = json!({
            "version": "0.1", "http": { "addr": "127.0.0.1:0" },
            "storage": { "filesystem": { "rootdirectory": folder.path() } },
        });
        fs::write(folder.path().join("config.yml"), config.to_string()).unwrap();
        let process = Command::new("docker-registry")
            .args([Path::new("serve"), &folder.path().join("config.yml")])
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .expect("docker-registry is installed");
        let mut registry = Self { process, address: String::new(), folder };
        let mut log = BufReader::new(registry.process.stderr.take().unwrap()).lines();
        let address =
            |line: String| Some(line.split_once("listening on ")?.1.split('"').next()?.into());
        registry.address = log.by_ref().map(Result::unwrap).find_map(address).unwrap();
        std::thread::spawn(move || log.map_while(Result::ok).count());
        registry
    }

    fn source(&self, name: &str) -> ImageSource {
        ImageSource::Registry(format!("{}/{name}", self.address))
    }

    fn push(&self, options: &[&str], layout: &Layout, name: &str) -> ImageSource {
        let source = self.source(name);
        skopeo_copy(options, &layout.source(None), &format!("docker://{source}"));
        source
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[actix_rt::test]
async fn a_tag_is_resolved_once_and_then_works_offline() {
    let (host, registry) = (Host::new(), Registry::start());
    let source = registry.push(&[], &Layout::of(&["a", "b"]), "acme/notes");
    let (image, progress) = host.try_resolve(&source).await.unwrap();
    let size = (gzip(&layer("a")).len() + gzip(&layer("b")).len()) as u64;
    assert!(!progress.is_empty() && progress.is_sorted());
    assert!(progress.iter().all(|&(done, total)| done <= total && total == size));

    registry.push(&[], &Layout::of(&["moved"]), "acme/notes");
    assert_eq!(host.resolve(&registry.source("acme/notes:latest")).await, image);
    drop(registry);
    let host = host.restart();
    assert_eq!(host.try_resolve(&source).await.unwrap(), (image.clone(), vec![]));
    assert_eq!(host.names(&image).await, ["a", "b"]);
    Host::new().expect_refusal(&source, "Connection refused").await;
}

#[actix_rt::test]
async fn a_run_pulls_by_digest_from_the_first_reference_that_has_the_image() {
    let registry = Registry::start();
    let mut image = Host::new().resolve(&registry.push(&[], &Layout::of(&["a"]), "notes")).await;
    let (host, unhinted) = (Host::new(), Image { references: vec![], ..image.clone() });
    assert!(host.run(&unhinted, None).await.unwrap_err().to_string().contains("names no registry"));
    image.references.push(image.references[0].clone());
    image.references[0].name = "elsewhere".into();
    assert_eq!(host.names(&image).await, ["a"]);
    assert_eq!(host.names(&unhinted).await, ["a"]);
}

#[actix_rt::test]
async fn dockers_manifests_and_chunked_zstd_layers_are_pulled_too() {
    let registry = Registry::start();
    for (name, options) in [
        ("docker", &["--format=v2s2"][..]),
        ("zstd", &["--dest-compress", "--dest-compress-format=zstd:chunked"]),
    ] {
        let (host, source) = (Host::new(), registry.push(options, &Layout::of(&[name]), name));
        assert_eq!(host.names(&host.resolve(&source).await).await, [name]);
    }
}

#[actix_rt::test]
async fn an_index_gives_the_image_for_this_host_or_says_what_it_has() {
    let (host, registry, layout) = (Host::new(), Registry::start(), Layout::new());
    let (here, windows) =
        (format!("linux/{}", Arch::default()), format!("windows/{}", Arch::default()));
    let index = layout.index(&["unknown/unknown", "linux/mips", &windows, &here]);
    layout.tag(&[("1", index.clone())]);
    let image = host.resolve(&registry.push(&["--all"], &layout, "several")).await;
    assert_eq!(host.names(&image).await, [&*here]);
    let by_index = Image { digest: index["digest"].as_str().unwrap().into(), references: vec![] };
    assert_eq!(host.names(&by_index).await, [here]);

    layout.tag(&[("1", layout.index(&["linux/mips", "unknown/unknown"]))]);
    let foreign = registry.push(&["--all"], &layout, "foreign");
    host.expect_refusal(&foreign, "built for linux/mips, and this host is").await;
}

#[actix_rt::test]
async fn a_wrong_name_or_a_damaged_layer_is_refused_with_the_reason() {
    let (host, registry) = (Host::new(), Registry::start());
    let source = registry.push(&[], &Layout::of(&["a"]), "notes");
    host.expect_refusal(&registry.source("notes:2"), "has no such image").await;
    host.expect_refusal(&registry.source("other"), "has no such image").await;
    host.expect_refusal(&registry.source("Notes"), "is not an image reference").await;

    let packed = gzip(&layer("a"));
    let hex = &digest(&packed)[7..];
    let stored = format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]);
    fs::write(registry.folder.path().join(stored), vec![0; packed.len()]).unwrap();
    host.expect_refusal(&source, "does not match").await;
    assert_eq!((host.count("layers"), host.count("pins"), host.count("tmp")), (0, 0, 0));
}

/// What a [`relay`] does with one request.
#[derive(Clone, Copy)]
enum Fate {
    Pass,
    /// It passes on this many bytes of the answer's body, and hangs up.
    Cut(usize),
    /// The same as `Pass`, but the registry is not shown the request's `Range`.
    Whole,
    /// It answers 429 with this `Retry-After`.
    Limit(&'static str),
}

/// Starts a relay in front of a registry. `fate` is given each request's head. Returns the image's
/// source through the relay, and the heads that the relay has seen.
async fn relay(
    registry: &Registry,
    name: &str,
    mut fate: impl FnMut(&str) -> Fate + 'static,
) -> (ImageSource, Rc<RefCell<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, seen) = (listener.local_addr().unwrap(), Rc::<RefCell<Vec<_>>>::default());
    let (log, registry) = (seen.clone(), registry.address.clone());
    actix_rt::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let (mut reader, mut head) = (tokio::io::BufReader::new(&mut socket), String::new());
            while reader.read_line(&mut head).await.unwrap() > 2 {}
            let fate = fate(&head);
            log.borrow_mut().push(head.clone());
            let mut answer = Vec::new();
            if let Fate::Limit(after) = fate {
                let head =
                    format!("HTTP/1.1 429 \r\nRetry-After: {after}\r\nConnection: close\r\n\r\n");
                answer = head.into();
            } else {
                let range = if matches!(fate, Fate::Whole) { "no-range:" } else { "range:" };
                let head = head.replace("range:", range);
                let head = head.replace("\r\n\r\n", "\r\nConnection: close\r\n\r\n");
                let mut upstream = TcpStream::connect(&registry).await.unwrap();
                upstream.write_all(head.as_bytes()).await.unwrap();
                upstream.read_to_end(&mut answer).await.unwrap();
            }
            if let Fate::Cut(bytes) = fate {
                let body = answer.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4;
                answer.truncate(body + bytes);
            }
            socket.write_all(&answer).await.ok();
        }
    });
    (ImageSource::Registry(format!("{address}/{name}")), seen)
}

/// Pulls an image until that succeeds, and applies `fates` in order to the requests for its layer.
/// Returns the count of failed pulls, and the byte at which each request for the layer began.
async fn pull_through(fates: Vec<Fate>) -> (usize, Vec<u64>) {
    let (host, registry) = (Host::new(), Registry::start());
    registry.push(&[], &Layout::of(&["a"]), "notes");
    let layer = digest(&gzip(&layer("a")));
    let (wanted, mut fates) = (layer.clone(), fates.into_iter());
    let mut fate = move |head: &str| head.contains(&wanted).then(|| fates.next()).flatten();
    let (source, seen) = relay(&registry, "notes", move |it| fate(it).unwrap_or(Fate::Pass)).await;
    let mut failures = 0;
    while let Err(failure) = host.try_resolve(&source).await {
        assert!(failure.to_string().contains("cannot reach") && failures == 0, "{failure}");
        failures += 1;
    }
    assert_eq!(host.names(&host.resolve(&source).await).await, ["a"]);
    assert_eq!(host.count("tmp"), 0);
    let start = |head: &String| head.split_once("bytes=")?.1.split_once('-')?.0.parse().ok();
    let asked = seen.take().into_iter().filter(|head| head.contains(&layer));
    (failures, asked.map(|head| start(&head).unwrap_or(0)).collect())
}

#[actix_rt::test]
async fn a_broken_download_goes_on_where_it_broke_even_if_the_registry_has_no_ranges() {
    assert_eq!(pull_through(vec![Fate::Cut(10); 5]).await, (0, vec![0, 10, 20, 30, 40, 50]));
    assert_eq!(pull_through(vec![Fate::Cut(10), Fate::Whole]).await, (0, vec![0, 10]));
}

#[actix_rt::test]
async fn a_download_that_gets_no_further_fails_and_the_next_pull_finishes_it() {
    let fates = vec![Fate::Cut(10), Fate::Cut(0), Fate::Cut(0), Fate::Cut(0)];
    assert_eq!(pull_through(fates).await, (1, vec![0, 10, 10, 10, 10]));
}

#[actix_rt::test]
async fn a_short_retry_after_is_waited_out_and_during_a_long_one_the_registry_is_not_asked() {
    assert_eq!(pull_through(vec![Fate::Limit("1")]).await, (0, vec![0, 0]));

    let (host, registry) = (Host::new(), Registry::start());
    let (source, seen) = relay(&registry, "notes", |_| Fate::Limit("900")).await;
    for _ in 0..3 {
        host.expect_refusal(&source, "will not ask it for another").await;
    }
    assert_eq!(seen.borrow().len(), 1);
}

/// Serves the layout to holders of a token, which it gives out for every repository but `private`.
/// Returns its address and the paths that it has served.
async fn token_registry(layout: Layout, tags: Value) -> (String, Rc<RefCell<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, served) = (listener.local_addr().unwrap(), Rc::<RefCell<Vec<_>>>::default());
    let log = served.clone();
    actix_rt::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let (mut reader, mut head) = (tokio::io::BufReader::new(&mut socket), String::new());
            while reader.read_line(&mut head).await.unwrap() > 2 {}
            let Some(path) = head.split(' ').nth(1) else { continue };
            let name = path.rsplit('/').next().unwrap();
            let (status, body) = if path.starts_with("/token") && !path.contains("private") {
                (200, br#"{"token":"t0k3n"}"#.to_vec())
            } else if head.contains("Bearer t0k3n") {
                log.borrow_mut().push(name.to_owned());
                (200, fs::read(layout.path(tags[name]["digest"].as_str().unwrap_or(name))).unwrap())
            } else {
                (401, Vec::new())
            };
            let head = format!(
                "HTTP/1.1 {status} \r\nWWW-Authenticate: Bearer realm=\"http://{address}/token\"\r\n\
                 Content-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            );
            socket.write_all(&[head.as_bytes(), &body].concat()).await.unwrap();
        }
    });
    (address.to_string(), served)
}

#[actix_rt::test]
async fn concurrent_pulls_with_an_anonymous_token_fetch_each_manifest_and_layer_once() {
    let layout = Layout::new();
    let tags = json!({ "1": layout.image(&["base", "one"]), "2": layout.image(&["base", "two"]) });
    let (host, (address, served)) = (Host::new(), token_registry(layout, tags).await);
    let sources =
        [1, 2, 1, 2, 1].map(|tag| ImageSource::Registry(format!("{address}/notes:{tag}")));
    let images = join_all(sources.iter().map(|source| host.resolve(source))).await;
    assert_eq!(host.names(&images[3]).await, ["base", "two"]);
    // Two manifests, two configurations and three layers.
    assert_eq!(served.borrow().len(), 7, "{served:?}");
}

#[actix_rt::test]
async fn a_private_image_is_refused_with_the_remedy() {
    let (address, _) = token_registry(Layout::new(), json!({})).await;
    let source = ImageSource::Registry(format!("{address}/private"));
    Host::new().expect_refusal(&source, "refuses anonymous access").await;
}

/// Answers each request with `status` and a body that has no end. Before that, with `asks_token`,
/// it sends the client to its token server. Returns its address and the count of bytes sent.
async fn endless_registry(status: u16, asks_token: bool) -> (String, Rc<RefCell<usize>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, sent) = (listener.local_addr().unwrap(), Rc::<RefCell<usize>>::default());
    let count = sent.clone();
    actix_rt::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let count = count.clone();
            actix_rt::spawn(async move {
                let (mut reader, mut head) =
                    (tokio::io::BufReader::new(&mut socket), String::new());
                while reader.read_line(&mut head).await.unwrap() > 2 {}
                let status = if asks_token && !head.contains("/token") { 401 } else { status };
                let head = format!(
                    "HTTP/1.1 {status} \r\nWWW-Authenticate: Bearer realm=\"http://{address}/token\"\r\n\r\n"
                );
                socket.write_all(head.as_bytes()).await.unwrap();
                while socket.write_all(&[b' '; 1 << 16]).await.is_ok() {
                    *count.borrow_mut() += 1 << 16;
                }
            });
        }
    });
    (address.to_string(), sent)
}

#[actix_rt::test]
async fn a_manifest_a_token_or_an_error_page_without_end_is_read_only_to_its_limit() {
    for (status, asks_token, expected) in
        [(200, false, "is over 4 MiB"), (200, true, "gave no token"), (500, false, "500")]
    {
        let (address, sent) = endless_registry(status, asks_token).await;
        Host::new().expect_refusal(&ImageSource::Registry(format!("{address}/a")), expected).await;
        // The kernel's buffers take some of it too.
        assert!(*sent.borrow() < 64 << 20, "{sent:?}");
    }
}
