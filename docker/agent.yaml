# A remote agent, for a machine that can only call out. docs/agents.md has the steps.
name: towpath-agent

services:
  agent:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [towpath, agent, run, --state-folder, /var/lib/towpath/tokens]
    # TOWPATH_AGENT_URL and TOWPATH_AGENT_TOKEN, and any other setting.
    env_file: agent.env
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Longer than TOWPATH_SHUTDOWN_SECONDS and the four seconds that handing work back may take.
    stop_grace_period: 20s
    volumes: ["state:/var/lib/towpath"]

volumes:
  state:
