//! The labels and annotations that mean something to Stallage.

/// Namespace label that names the owning Account. An empty value means no owner.
pub const ACCOUNT: &str = "kiosk.sh/account";

/// Namespace label present while the owning Account is suspended.
pub const SUSPENDED: &str = "stallage.dev/suspended";

/// Label on objects inside a Space that tenants may not change or delete.
pub const PROTECTED: &str = "stallage.dev/protected";

/// Namespace annotation that ties a Space to the reservation that admitted it.
pub const RESERVATION: &str = "stallage.dev/reservation";

/// Namespace annotation listing the keys taken from `spaceTemplate`, so that they can be withdrawn.
pub const TEMPLATE_KEYS: &str = "stallage.dev/template-keys";

/// Namespace annotation with the Pod Security labels that policies raised, and what they were before.
pub const POD_SECURITY: &str = "stallage.dev/pod-security";

/// PersistentVolume label that names the first Account to have used it.
pub const USED_BY: &str = "stallage.dev/used-by";

/// Whether Stallage alone sets this key on a namespace, whatever an Account allows.
pub fn is_internal(key: &str) -> bool {
    [ACCOUNT, SUSPENDED, PROTECTED, RESERVATION, TEMPLATE_KEYS, POD_SECURITY].contains(&key)
}
