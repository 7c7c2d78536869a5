# shellcheck shell=bash
# Completion for verbena. Commands, options and most values come from --help, so they match
# whichever version is installed.

_verbena_offer() {
  mapfile -t COMPREPLY < <(compgen -W "$1" -- "$cur")
}

# The lines of a help text that introduce options, without their descriptions.
_verbena_options() {
  "$verbena" help "$1" 2>/dev/null |
    sed -nE '/^(Usage:|  +verbena )/{s/.*verbena //p;d}; /^ {1,6}-/{s/^ +//;s/  .*//;p}'
}

# What OPTION takes, such as FILE or roce|iwarp. Nothing for a flag.
_verbena_value() {
  sed -nE "/^-/s/(^|.*, )$2(, -[-a-z]+)? ([^ ,]+).*/\\3/p" <<<"$1" | head -n 1
}

# `run` and `cluster` take a command line after their options. Returns 1 if the cursor is still before it.
_verbena_program() {
  local at=2 word offset
  while ((at < cword)); do
    word=${words[at]}
    [[ $word == -* ]] || break
    ((at++))
    [[ $word != -- ]] || break
    [[ $word == *[^-a-z]* || -z $(_verbena_value "$options" "$word") ]] || ((at++))
  done
  ((at < cword)) || [[ $at == "$cword" && $cur != -* ]] || return 1
  # Bash's own list of words is also split at = and :.
  for ((offset = at; offset < COMP_CWORD; offset++)); do
    [[ ${COMP_WORDS[offset]} != "${words[at]}" ]] || break
  done
  _command_offset "$offset"
  return 0
}

_verbena() {
  local cur prev words cword split options value=
  _init_completion -s -n : || return
  local verbena=${words[0]/#\~/$HOME} command=${words[1]}

  if [[ $cword == 1 || $cword == 2 && $command == help ]]; then
    _verbena_offer "--help --version
      $("$verbena" --help 2>/dev/null | sed -nE '/^Commands:/,/^$/s/^  ([a-z]+).*/\1/p')"
    return
  fi

  options=$(_verbena_options "$command")
  [[ $command != @(demo|doctor|iser|ping) ]] || options+=$'\n'$(_verbena_options run)
  [[ $prev != -+([-a-zA-Z]) ]] || value=$(_verbena_value "$options" "$prev")
  if [[ $command == @(run|cluster) && $split != true ]] && _verbena_program; then
    return
  fi

  case $value in
    *\|*) _verbena_offer "${value//|/ }" ;;
    DIR) _filedir -d ;;
    FILE) _filedir ;;
    SEVERITY) _verbena_offer "info warning error" ;;
    WHEN) _verbena_offer "auto always never" ;;
    SOURCE)
      _verbena_offer "verbena0 any
        $(command ls /sys/class/{net,infiniband}/ 2>/dev/null | grep -v :)"
      ;;
    ?*) ;;
    *)
      if [[ $cur == -* ]]; then
        _verbena_offer "--help $(grep ^- <<<"$options" | grep -oE '(^| )--?[a-zA-Z][-a-z]*')"
      elif [[ $command == iser && $cword == 2 ]]; then
        _verbena_offer "$(sed -nE 's/^iser ([a-z]+).*/\1/p' <<<"$options" | sort -u)"
      elif [[ $command == ping ]]; then
        _known_hosts_real -- "$cur"
      else
        _filedir
      fi
      ;;
  esac
}

complete -F _verbena verbena
