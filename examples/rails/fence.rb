# An Oncegate fence for Rails on PostgreSQL. `oncegate example fence-table` prints its table. Put it in lib/, and in config/application.rb:
#
#   require_relative "../lib/fence"
#   config.middleware.insert_after ActionDispatch::Executor, Fence, ENV.fetch("SETTLE_TOKEN"), %r{\A/orders(/|\z)}
#
# It answers POST /oncegate/settle. The last argument must match only actions that do all their work in the primary
# database. A keyed request is one transaction, with the attempt's row and the response. The action's own become
# savepoints, and its after_commit callbacks and Active Job's jobs wait for the end.
#
# It was tested with Rails 6.1 and pg 1.4. It is written for Rails up to 8.1, and refuses any later one.
require "json"
require "pg"

class Fence
  VERSIONS = Gem::Requirement.new(">= 6.1", "< 8.2.a")
  INSERT = "INSERT INTO oncegate_attempts (id, acted) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING id"
  SAVE = "UPDATE oncegate_attempts SET response = $2 WHERE id = $1 AND acted AND response = '{}' RETURNING id"
  READ = "SELECT acted, response::text FROM oncegate_attempts WHERE id = $1"
  # The gateway releases a key after these, so they must leave no work behind.
  ROLLED_BACK = [401, 403, 405, 411, 412, 413, 414, 415, 419, 421, 425, 426, 428, 429, 431, *500..599].freeze
  KEEP_THE_CONNECTION = "The fence needs a request to keep its connection"
  QUOTED = %r{'[^']*'|--[^\n]*|/\*.*?\*/|(\$\w*\$).*?\1}m
  ENDS = /(\A|;)\s*(BEGIN|START|COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!\s+TO))\b/i

  # For Active Record's connection. An action's outermost transaction would otherwise join the fence's.
  module Nested
    attr_accessor :fenced

    def transaction(requires_new: nil, **options, &block)
      super(requires_new: requires_new || (fenced && open_transactions == 1), **options, &block)
    end

    # Work on a new connection would commit with no row for the attempt.
    def reconnect!(...)
      fenced ? raise(KEEP_THE_CONNECTION) : super
    end

    # So that an action can catch the error of a lone statement and go on.
    %i[insert update delete exec_insert_all].each do |name|
      define_method(name) do |*arguments, **options|
        fenced ? transaction { super(*arguments, **options) } : super(*arguments, **options)
      end
    end
  end

  # For the driver's, which sees every statement. Outside the fence's transaction, each would commit by itself.
  module Guarded
    attr_accessor :fenced, :used, :refusal

    %w[query exec exec_params exec_prepared].flat_map { |name| [name, "async_#{name}", "sync_#{name}"] }
      .push("send_query", "send_query_params", "send_query_prepared").each do |name|
      define_method(name) do |sql, *rest, &block|
        if fenced && (transaction_status == PG::PQTRANS_IDLE || ENDS.match?(sql.b.gsub(QUOTED, " ")))
          raise self.refusal = "The fence needs `transaction` in place of BEGIN, COMMIT and ROLLBACK"
        end

        self.used = true
        super(sql, *rest, &block)
      end
    end
  end

  # For the pool, which replaces a connection that it has thrown away.
  module NoSecondConnection
    def checkout(...)
      Thread.current.thread_variable_get(:fenced)&.pool.equal?(self) ? raise(KEEP_THE_CONNECTION) : super
    end
  end

  # For Active Job. A job that runs at once, or that goes into a table of this database, is in the transaction already.
  module Jobs
    TABLES = { "delayed_job" => "Delayed::Job", "good_job" => "GoodJob::Job", "solid_queue" => "SolidQueue::Job",
               "que" => "ActiveRecord::Base", "inline" => "ActiveRecord::Base" }.freeze

    def enqueue(options = {})
      db, table = Thread.current.thread_variable_get(:fenced), TABLES[self.class.queue_adapter_name]&.safe_constantize
      return super if !db || (table.respond_to?(:connection_pool) && table.connection_pool.equal?(db.pool))

      db.add_transaction_record(AfterCommit.new { super(options) })
      self.successfully_enqueued = true if respond_to?(:successfully_enqueued=)
      self
    end

    module InBulk
      def perform_all_later(*jobs)
        Thread.current.thread_variable_get(:fenced) ? jobs.flatten.each(&:enqueue) && nil : super
      end
    end
  end

  # What a transaction takes for a record with an after_commit callback.
  class AfterCommit
    def initialize(&block) = @block = block
    def trigger_transactional_callbacks? = true
    def before_committed!(*) = nil
    def committed!(*, **) = @block.call
    def rolledback!(*, **) = nil
  end

  def initialize(app, token, paths)
    unless VERSIONS.satisfied_by?(ActiveRecord.gem_version)
      raise "The fence needs Rails #{VERSIONS}. In another version it may not see every statement"
    end

    ActiveSupport.on_load(:active_job) do
      prepend Jobs
      ActiveJob.singleton_class.prepend(Jobs::InBulk) if ActiveJob.respond_to?(:perform_all_later)
    end
    @app, @token, @paths = app, token, paths
  end

  def call(env)
    attempt = env["HTTP_ONCEGATE_ATTEMPT"].presence
    return @app.call(env) unless attempt || env["PATH_INFO"] == "/oncegate/settle"

    ActiveRecord::Base.connection_pool.with_connection { |db| attempt ? run(db, env, attempt) : settle(db, env) }
  end

  private

  def query(db, sql, *values)
    db.exec_query(sql, "Fence", values).rows.first
  end

  def run(db, env, attempt)
    status, headers, body = 409, { "oncegate-outcome" => "unknown" }, "" # if it has been settled, or has come twice
    used = true
    db.transaction do
      next unless query(db, INSERT, attempt, true)

      status, headers, body, used = nested(db) { @app.call(env) }
      raise ActiveRecord::Rollback if ROLLED_BACK.include?(status)

      lines = headers.flat_map { |name, values| Array(values).join("\n").split("\n").map { |one| "#{name}: #{one}" } }
      saved = JSON.generate(status: status, headers: lines, body_base64: [body].pack("m0"))
      raise "The fence's transaction has been rolled back" unless query(db, SAVE, attempt, saved)
    end
    # A success that has not used the transaction has gone round it. With no echo, the gateway stops trusting us.
    escaped = status < 300 && status != 202 && !used && headers.keys.none? { |name| name.casecmp?("oncegate-outcome") }
    [status, escaped ? headers : headers.merge("oncegate-attempt" => attempt), [body]]
  end

  def nested(db)
    connections = [db.extend(Nested), db.raw_connection.extend(Guarded)].each { |one| one.fenced = true }
    connections.last.used = connections.last.refusal = nil
    db.pool.extend(NoSecondConnection)
    Thread.current.thread_variable_set(:fenced, db)
    status, headers, body = yield
    content = "".b.tap { |whole| body.each { |chunk| whole << chunk.b } }
    raise connections.last.refusal if connections.last.refusal # the action may have rescued it, and lost some work

    [status.to_i, headers, content, connections.last.used]
  ensure
    body.close if body.respond_to?(:close)
    Thread.current.thread_variable_set(:fenced, nil)
    connections&.each { |one| one.fenced = false }
  end

  def settle(db, env)
    right = ActiveSupport::SecurityUtils.secure_compare(env["HTTP_AUTHORIZATION"].to_s, "Bearer #{@token}")
    return [401, {}, []] unless right && @token.present?

    attempt, path = JSON.parse(env["rack.input"].read).values_at("attempt", "path")
    return [404, {}, []] unless @paths.match?(path)

    query(db, INSERT, attempt, false) # this waits for an open transaction, and shuts out a late one
    acted, response = query(db, READ, attempt)
    answer = { attempt: attempt, acted: acted }.merge(JSON.parse(response))
    [200, { "content-type" => "application/json" }, [JSON.generate(answer)]]
  end
end
