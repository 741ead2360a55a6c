//! Images on the provider's host.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use purser_provider::runtime::{ImageProcess, Root};
use purser_wire::payload::image::ImageSource;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{Host, skopeo_copy};
use crate::layout::{Layout, configuration, digest, gzip, layer, tar};

#[actix_rt::test]
async fn host_and_rootfs_have_steady_digests_and_are_found_again_by_their_source() {
    let (host, folder) = (Host::new(), TempDir::new().unwrap());
    let rootfs = ImageSource::Rootfs(folder.path().into());
    assert_ne!(host.resolve(&rootfs).await, host.resolve(&ImageSource::Host).await);
    for (source, root) in
        [(ImageSource::Host, None), (rootfs, Some(Root::Folder(folder.path().into())))]
    {
        let image = Host::new().resolve(&source).await;
        assert_eq!(image, host.resolve(&source).await);
        let found = host.run(&image, Some(&source)).await.unwrap().root;
        assert_eq!(Some(found).filter(|found| !found.is_host()), root);
    }
}

#[actix_rt::test]
async fn a_layout_gives_its_layers_and_its_process_and_is_not_needed_afterwards() {
    let (host, layout) = (Host::new(), Layout::of(&["a", "b", "a"]));
    let image = host.resolve(&layout.source(None)).await;
    drop(layout);
    assert_eq!(host.names(&image).await, ["a", "b", "a"]);
    let process = ImageProcess {
        entrypoint: vec!["serve".into()],
        env: vec!["A=1".into()],
        user: Some("app".into()),
        ..ImageProcess::default()
    };
    assert_eq!(host.run(&image, None).await.unwrap().process, process);
    for kept in [image.digest, digest(&gzip(&layer("b")))] {
        assert_eq!(digest(&fs::read(host.store("blobs").join(&kept[7..])).unwrap()), kept);
    }
}

#[actix_rt::test]
async fn layers_may_be_plain_gzip_or_zstd_in_several_frames() {
    let zstd = |content: &[u8]| compress_to_vec(content, CompressionLevel::Fastest);
    let skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi".to_vec();
    let (gzipped, framed) = (layer("gzip"), layer("zstd"));
    let packed = [
        layer("plain"),
        [gzip(&gzipped[..514]), gzip(&gzipped[514..])].concat(),
        [zstd(&framed[..514]), skippable.clone(), zstd(&framed[514..]), skippable].concat(),
    ];
    let (host, layout, names) = (Host::new(), Layout::new(), ["plain", "gzip", "zstd"]);
    layout.tag(&[("1", layout.manifest(&configuration(&names), &packed))]);
    assert_eq!(host.names(&host.resolve(&layout.source(None)).await).await, names);
}

#[actix_rt::test]
async fn a_layout_with_several_images_needs_a_tag_and_they_share_their_base() {
    let (host, layout) = (Host::new(), Layout::new());
    layout.tag(&[("1", layout.image(&["base", "one"])), ("2", layout.image(&["base", "two"]))]);
    host.expect_refusal(&layout.source(None), r#"several images, ["1", "2"]"#).await;
    host.expect_refusal(&layout.source(Some("3")), r#"its tags are ["1", "2"]"#).await;
    let (one, two) = (layout.source(Some("1")), layout.source(Some("2")));
    let (one, two) = tokio::join!(host.resolve(&one), host.resolve(&two));
    assert_eq!(host.names(&one).await, ["base", "one"]);
    assert_eq!(host.names(&two).await, ["base", "two"]);
    assert_eq!(host.count("layers"), 3);
}

#[actix_rt::test]
async fn a_damaged_manifest_configuration_or_layer_is_refused_and_leaves_nothing() {
    let layout = Layout::new();
    let manifest = layout.image(&["a"]);
    layout.tag(&[("1", manifest.clone())]);
    let config = digest(configuration(&["a"]).to_string().as_bytes());
    for blob in [manifest["digest"].as_str().unwrap(), &config, &digest(&gzip(&layer("a")))] {
        let (host, sound) = (Host::new(), fs::read(layout.path(blob)).unwrap());
        fs::write(layout.path(blob), vec![b' '; sound.len()]).unwrap();
        host.expect_refusal(&layout.source(None), &format!("{blob} does not match")).await;
        assert_eq!((host.count("layers"), host.count("tmp")), (0, 0));
        fs::write(layout.path(blob), sound).unwrap();
        assert_eq!(host.names(&host.resolve(&layout.source(None)).await).await, ["a"]);
    }
}

#[actix_rt::test]
async fn an_image_cannot_plant_a_layer_under_another_images_name() {
    let (host, forged) = (Host::new(), Layout::new());
    forged.tag(&[("1", forged.manifest(&configuration(&["honest"]), &[layer("forged")]))]);
    host.expect_refusal(&forged.source(None), "does not match").await;
    let honest = host.resolve(&Layout::of(&["honest"]).source(None)).await;
    assert_eq!(host.names(&honest).await, ["honest"]);
}

#[actix_rt::test]
async fn an_image_that_cannot_run_here_is_refused_with_the_reason() {
    let (host, layout) = (Host::new(), Layout::new());
    let mut foreign = configuration(&["a"]);
    foreign["architecture"] = json!("mips");
    for (entry, expected) in [
        (json!({ "digest": "sha256:../../index.json", "size": 1 }), "is not a digest"),
        (layout.manifest(&foreign, &[layer("a")]), "built for linux/mips"),
        (layout.manifest(&json!({}), &[layer("a")]), "not a container image"),
        (layout.manifest(&configuration(&[]), &[layer("a")]), "1 layers and its configuration 0"),
        (layout.image(&["a"; 129]), "more than 128 layers"),
    ] {
        layout.tag(&[("1", entry)]);
        host.expect_refusal(&layout.source(None), expected).await;
    }
}

#[actix_rt::test]
async fn what_skopeo_saves_reads_in_both_forms_plain_or_gzipped() {
    let (layout, folder) = (Layout::of(&["a", "b"]), TempDir::new().unwrap());
    for (form, name) in
        [(ImageSource::OciArchive as fn(_) -> _, "oci"), (ImageSource::DockerArchive, "docker")]
    {
        let (plain, gzipped) = (folder.path().join(name), folder.path().join("gzipped"));
        skopeo_copy(&[], &layout.source(None), &form(plain.clone()).to_string());
        fs::write(&gzipped, gzip(&fs::read(&plain).unwrap())).unwrap();
        for source in [plain, gzipped].map(form) {
            let host = Host::new();
            assert_eq!(host.names(&host.resolve(&source).await).await, ["a", "b"]);
        }
    }
}

#[actix_rt::test]
async fn docker_save_reads_in_its_old_form_with_linked_layers_and_in_its_new_form() {
    let (config, layer) = (configuration(&["a", "a"]).to_string(), layer("a"));
    let hex = |content: &[u8]| digest(content)[7..].to_owned();
    let saved = |config_name: &str, layers: [&str; 2]| {
        let manifest =
            json!([{ "Config": config_name, "RepoTags": null, "Layers": layers }]).to_string();
        tar(&[
            (config_name, config.as_bytes()),
            (layers[0], &layer),
            ("manifest.json", manifest.as_bytes()),
        ])
    };
    let mut old =
        saved(&format!("{}.json", hex(config.as_bytes())), ["1/layer.tar", "2/layer.tar"]);
    let mut link = tar::Header::new_gnu();
    link.set_entry_type(tar::EntryType::Symlink);
    link.set_size(0);
    old.append_link(&mut link, "2/layer.tar", "../1/layer.tar").unwrap();
    let blob = |content: &[u8]| format!("blobs/sha256/{}", hex(content));
    let new = saved(&blob(config.as_bytes()), [&blob(&layer), &blob(&layer)]);

    for archive in [old, new] {
        let (host, file) = (Host::new(), tempfile::NamedTempFile::new().unwrap());
        fs::write(&file, archive.into_inner().unwrap()).unwrap();
        let image = host.resolve(&ImageSource::DockerArchive(file.path().into())).await;
        assert_eq!(host.names(&image).await, ["a", "a"]);
    }
}

#[actix_rt::test]
async fn an_archive_is_read_again_only_when_it_has_changed() {
    let (host, folder) = (Host::new(), TempDir::new().unwrap());
    let source = ImageSource::OciArchive(folder.path().join("image.tar"));
    for name in ["first", "second"] {
        skopeo_copy(&[], &Layout::of(&[name]).source(None), &source.to_string());
        let (image, progress) = host.try_resolve(&source).await.unwrap();
        assert_eq!(host.names(&image).await, [name]);
        assert!(!progress.is_empty());
        // Requests for one source share their progress until the last of their threads has ended.
        let deadline = Instant::now() + Duration::from_secs(60);
        while host.try_resolve(&source).await.unwrap() != (image.clone(), vec![]) {
            assert!(Instant::now() < deadline, "it is read each time");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

#[actix_rt::test]
async fn a_missing_or_wrong_archive_is_refused_with_the_reason() {
    let (host, folder) = (Host::new(), TempDir::new().unwrap());
    let path = folder.path().join("image.tar");
    let source = ImageSource::DockerArchive(path.clone());
    host.expect_refusal(&source, "No such file or directory").await;
    fs::write(&path, "not a tar file".repeat(100)).unwrap();
    host.expect_refusal(&source, "not a whole tar archive").await;
    fs::write(&path, &layer(&"a".repeat(2000))[..1024]).unwrap();
    host.expect_refusal(&source, "not a whole tar archive").await;
    fs::write(&path, layer("a")).unwrap();
    host.expect_refusal(&source, r#"has no "manifest.json""#).await;
}

#[actix_rt::test]
async fn the_store_is_private_and_what_a_crash_left_half_done_is_swept() {
    let state = TempDir::new().unwrap();
    fs::create_dir_all(state.path().join("images/tmp/half/done")).unwrap();
    let host = Host::with_state(state);
    assert_eq!(host.count("tmp"), 0);
    assert_eq!(fs::metadata(host.store("")).unwrap().permissions().mode() & 0o777, 0o700);
}
