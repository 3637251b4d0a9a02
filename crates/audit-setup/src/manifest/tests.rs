use super::*;

const FOLDER: &str = "/etc/kubernetes/stallage/audit";
const POD: &str = "\
# Ask before you touch this.
apiVersion: v1
kind: Pod
metadata:
  name: kube-apiserver
  namespace: kube-system
spec:
  containers:
  - command:
    - kube-apiserver
    - --etcd-servers=https://127.0.0.1:2379 # local
    # - --profiling=false
    name: kube-apiserver
    volumeMounts:
    - mountPath: /pki
      name: certs
      readOnly: true
  # Needed.
  hostNetwork: true
  volumes:
  - hostPath:
      path: /etc/kubernetes/pki
    name: certs
status: {}
";

fn sinks(log: &str, webhook: bool) -> Sinks {
    Sinks { log: log.parse().ok().map(Log::at), webhook }
}

fn enable(source: &str, sinks: &Sinks, replace: bool) -> Result<String, Error> {
    Manifest::parse(source)?.enabled(sinks, FOLDER, "1", replace)
}

fn disable(source: &str) -> String {
    Manifest::parse(source).unwrap().disabled(FOLDER).unwrap()
}

fn with_flags(flags: &str) -> String {
    POD.replace("    - kube-apiserver\n", &format!("    - kube-apiserver\n{flags}\n"))
}

#[test]
fn any_series_of_changes_only_adds_lines_and_is_undone_to_the_byte() {
    let choices = [sinks("", true), sinks("/var/log/a: #b/c.log", false), sinks("/logs/d.log", true)];
    for source in
        [POD.to_owned(), POD.replace('\n', "\r\n"), POD.replace("command:", "args:"), format!("---\n{POD}")]
    {
        for (first, second) in choices.iter().flat_map(|first| choices.iter().map(move |it| (first, it))) {
            let enabled = enable(&enable(&source, first, false).unwrap(), second, false).unwrap();
            let mut lines = enabled.lines();
            assert!(source.lines().all(|line| lines.any(|it| it == line)), "{enabled}");
            assert_eq!(Manifest::parse(&enabled).unwrap().sinks(FOLDER).as_ref(), Some(second));
            assert_eq!(enable(&enabled, second, false).unwrap(), enabled);
            assert_eq!(disable(&enabled), source);
        }
    }
}

#[test]
fn json_stays_json() {
    let pod = yaml::parse(POD).unwrap();
    let enabled = enable(&pod.to_string(), &sinks("", true), false).unwrap();
    assert!(serde_json::from_str::<Value>(&enabled).unwrap().to_string().contains("--audit-policy-file"));
    assert_eq!(serde_json::from_str::<Value>(&disable(&enabled)).unwrap(), pod);
}

#[test]
fn flags_set_by_hand_are_replaced_only_on_request_and_come_back() {
    let source = with_flags("    - --audit-policy-file\n    - /mine.yaml\n    - --audit-log-path=/mine.log");
    let refusal = enable(&source, &sinks("", true), false).unwrap_err().to_string();
    assert!(refusal.contains("already sets --audit-policy-file=/mine.yaml. Pass --replace"), "{refusal}");

    let enabled = enable(&source, &sinks("", true), true).unwrap();
    assert_eq!(enable(&enabled, &sinks("", true), false).unwrap(), enabled);
    let manifest = Manifest::parse(&enabled).unwrap();
    assert_eq!(manifest.flag("audit-policy-file"), Some("/etc/kubernetes/stallage/audit/policy.yaml"));
    assert_eq!(manifest.flag("audit-log-path"), Some("/mine.log"));

    let disabled = disable(&enabled);
    let manifest = Manifest::parse(&disabled).unwrap();
    assert_eq!(manifest.flag("audit-policy-file"), Some("/mine.yaml"));
    assert_eq!(manifest.flag("audit-log-path"), Some("/mine.log"));
    assert!(!disabled.contains("stallage"), "{disabled}");
    assert_eq!(disable(&source), source);
}

#[test]
fn a_folder_is_never_mounted_twice() {
    let refusal = enable(POD, &sinks("/pki/audit.log", false), false).unwrap_err().to_string();
    assert!(refusal.contains("\"certs\" is mounted at /pki, but read-only"), "{refusal}");

    let writable = POD.replace("      readOnly: true\n", "").replace("/etc/kubernetes/pki", "/pki/");
    let enabled = enable(&writable, &sinks("/pki/audit.log", false), false).unwrap();
    assert_eq!(enabled.matches("mountPath: /pki").count(), 1);
    assert_eq!(disable(&enabled), writable);
}

#[test]
fn what_is_not_kube_apiserver_is_refused() {
    for (source, expected) in [
        ("", "not a Pod"),
        ("[1]", "not a Pod"),
        ("a: [", "not valid YAML"),
        (&POD.replace("- --etcd", "- exec kube-apiserver --etcd"), "in command or args"),
        (&POD.replace("metadata:", "metadata:\n  annotations: 5"), "not a Pod"),
    ] {
        let refusal = enable(source, &sinks("", true), false).unwrap_err().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn the_server_and_its_files_are_found_on_the_host() {
    let manifest = Manifest::parse(POD).unwrap();
    assert_eq!(manifest.on_host("/pki/proxy.crt"), Path::new("/etc/kubernetes/pki/proxy.crt"));
    assert_eq!(manifest.address(), "127.0.0.1:6443");
    let source = with_flags("    - --bind-address=fd00::1\n    - --secure-port=443");
    assert_eq!(Manifest::parse(&source).unwrap().address(), "[fd00::1]:443");
    assert!(manifest.is_defined_by(&format!("{source}---\nmore: true")));
    assert!(!manifest.is_defined_by(&POD.replace("kube-system", "other")));
}
