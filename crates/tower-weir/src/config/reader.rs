use crate::model::ConfigError;

/// Who will apply the file's limits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reader {
    Application,
    Gateway,
    /// A command that only shows the limits, or whose file is an application's.
    Command,
}

impl Reader {
    /// Refuses a setting that an application would silently ignore.
    pub(super) fn check_is_gateway(self, fix: &str) -> Result<(), ConfigError> {
        match self {
            Self::Application => Err(ConfigError::new(format!("only the gateway can do this; {fix}"))),
            Self::Gateway | Self::Command => Ok(()),
        }
    }
}
