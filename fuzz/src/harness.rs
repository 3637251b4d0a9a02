//! How every target is run: on a small stack, and on a text in which a few bytes can stand for a long chain.

/// The stack of a replica's threads.
const STACK: usize = 2 << 20;
/// More than any object can hold.
const LONGEST: usize = 2 << 20;

/// Runs `target` on `text`, in which `«40»ab«»` stands for 40 times `ab`. A fuzzer's mutations alone would not make
/// a chain long enough to overflow a stack.
pub fn run(target: fn(&str), text: &str) {
    let text = expand(text);
    let thread = std::thread::Builder::new().stack_size(STACK).spawn(move || target(&text));
    if let Err(panic) = thread.unwrap().join() {
        std::panic::resume_unwind(panic);
    }
}

fn expand(text: &str) -> String {
    let mut parts = text.split('«');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (count, link) = part.split_once('»').unwrap_or(("", part));
        let room = LONGEST.saturating_sub(expanded.len()) / link.len().max(1);
        expanded.push_str(&link.repeat(count.parse().unwrap_or(1).min(room)));
    }
    expanded
}

/// Returns what `work` makes, and panics if it ever holds more than `mib`.
pub(crate) fn within_mib<T>(mib: u64, work: impl FnOnce() -> T) -> T {
    let mut made = None;
    let most = allocation_counter::measure(|| made = Some(work())).bytes_max;
    assert!(most <= mib << 20, "it took {} MiB", most >> 20);
    made.unwrap()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_count_repeats_what_follows_it() {
        assert_eq!(super::expand("a«3»bc«»d«x"), "abcbcbcdx");
        assert_eq!(super::expand("«99999999»a«9»b").len(), super::LONGEST);
    }
}
