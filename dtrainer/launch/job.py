"""fit, validate, test and predict: from the settings to a call of the trainer."""

import dtrainer as dt
from dtrainer.launch import options


def run(command, arguments):
    parser, config = options.parse(command, arguments)
    if config.pop("print_config"):
        print(parser.dump(config, format="yaml"))
        return
    dt.seed_everything(config.trainer.seed or 0)
    built = parser.instantiate(config)
    getattr(built.trainer, command)(built.model, datamodule=built.data)
